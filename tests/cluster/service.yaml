# The service that the scenarios disturb. Pods have no route out, so the model comes from a volume.
apiVersion: v1
kind: PersistentVolume
metadata: {name: $namespace}
spec: {accessModes: [ReadOnlyMany], capacity: {storage: 1Gi}, hostPath: {path: "$models"}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: models}
spec: {accessModes: [ReadOnlyMany], resources: {requests: {storage: 1Gi}}, volumeName: $namespace}
---
apiVersion: serving.kvferry.dev/v1alpha1
kind: InferenceService
metadata:
  name: smol
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    volume: {persistentVolumeClaim: {claimName: models}}
    path: smol
  # In float32, an answer that moves to another worker is exactly the undisturbed one.
  engine: {device: cpu, dtype: float32, maxModelLen: 2048, kvCacheSize: 256Mi, hostCacheSize: 128Mi}
  api: {disaggregate: always}
  prefill: &workers
    replicas: 1
    gpus: 1
    gpuResource: $gpu
    resources:
      requests: {cpu: 50m, memory: 1Gi}
      limits: {cpu: 1, memory: 3Gi}
  decode: *workers
  gateway: &small
    resources: {requests: {cpu: 50m}}
  redis: *small
  ingress: {host: $host}
