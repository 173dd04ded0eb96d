# gpt-oss-20b on two 80 GB GPUs, with reasoning and tool calls. It is a bfloat16 conversion, since kvferry does not load
# MXFP4. The weights are downloaded once, into the ReadWriteMany claim hub-cache of 50Gi, which you create first.
apiVersion: serving.kvferry.dev/v1alpha1
kind: InferenceService
metadata:
  name: gpt-oss
spec:
  model:
    name: lmsys/gpt-oss-20b-bf16
    cache:
      persistentVolumeClaim: {claimName: hub-cache}
  engine:
    hostCacheSize: 16Gi
  prefill:
    gpus: 1
    resources:
      requests: {cpu: 4}
      limits: {memory: 64Gi}
    diskCache: {size: 100Gi}
  decode:
    gpus: 1
    resources:
      requests: {cpu: 4}
      limits: {memory: 64Gi}
