# Each phase scales by itself toward the latency targets, and to zero after half an hour without a request.
# New workers find the weights in the ReadWriteMany claim hub-cache, which you create first.
apiVersion: serving.kvferry.dev/v1alpha1
kind: InferenceService
metadata:
  name: qwen
spec:
  model:
    name: Qwen/Qwen3-8B
    cache:
      persistentVolumeClaim: {claimName: hub-cache}
  autoscaling:
    firstTokenSeconds: 1
    interTokenSeconds: 0.05
    idleSeconds: 1800
  prefill:
    minReplicas: 0
    maxReplicas: 4
    gpus: 1
    resources:
      requests: {cpu: 4}
      limits: {memory: 48Gi}
  decode:
    minReplicas: 0
    maxReplicas: 8
    gpus: 1
    resources:
      requests: {cpu: 4}
      limits: {memory: 48Gi}
  httpRoute:
    parentRefs: [{name: public, namespace: gateways}]
    hostnames: [qwen.example.com]
    scheme: https
