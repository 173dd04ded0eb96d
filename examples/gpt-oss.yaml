# gpt-oss-20b on two 80 GB GPUs, with reasoning and tool calls. Its experts stay in MXFP4, as published.
# The weights are downloaded once, into the ReadWriteMany claim hub-cache of 50Gi, which you create first.
apiVersion: serving.kvferry.dev/v1alpha1
kind: InferenceService
metadata:
  name: gpt-oss
spec:
  model:
    name: openai/gpt-oss-20b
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
