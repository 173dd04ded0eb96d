# One GPU for each role, a gated model, and TLS. First: kubectl create secret generic hub --from-literal token=hf_...
apiVersion: serving.kvferry.dev/v1alpha1
kind: InferenceService
metadata:
  name: llama
spec:
  model:
    name: meta-llama/Llama-3.1-8B-Instruct
    tokenSecretRef: {name: hub}
  engine:
    maxModelLen: 32768
    hostCacheSize: 8Gi
  prefill:
    gpus: 1
    resources:
      requests: {cpu: 4}
      limits: {memory: 48Gi}
    engine: {maxNumBatchedTokens: 16384}
  decode:
    gpus: 1
    resources:
      requests: {cpu: 4}
      limits: {memory: 48Gi}
  ingress:
    host: llm.example.com
    tlsSecretRef: {name: llm-tls}
