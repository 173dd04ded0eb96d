# A whole service. Without memory limits, each worker sizes its caches from what its node has free.
apiVersion: serving.kvferry.dev/v1alpha1
kind: InferenceService
metadata:
  name: smol
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  prefill: {replicas: 1}
  decode: {replicas: 2}
  ingress: {host: llm.example.com}
