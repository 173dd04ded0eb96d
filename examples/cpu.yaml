# A trial on a small cluster with no GPU. Reach it with: kubectl port-forward service/smol 8000
apiVersion: serving.kvferry.dev/v1alpha1
kind: InferenceService
metadata:
  name: smol
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  engine: {device: cpu}
  gateway: {replicas: 1}
  prefill:
    resources:
      requests: {cpu: 250m}
      limits: {memory: 2Gi}
  decode:
    resources:
      requests: {cpu: 250m}
      limits: {memory: 2Gi}
