# An object as release 0.1.0 stored it, with every kind of field. children.json is what that release made of it, and
# schema.json is its CRD's schema for spec, without the descriptions.
apiVersion: serving.kvferry.dev/v1alpha1
kind: InferenceService
metadata:
  name: smol
spec:
  model: {name: org/model, revision: v2, tokenSecretRef: {name: hub}}
  engine: {dtype: float32, kvCacheSize: 1Gi, enforceEager: true, pageSize: 32, hfOverrides: {rope: {factor: 2}}}
  api: {servedModelName: mine, disaggregate: always, restartTimeout: 30}
  prefill:
    gpus: 1
    engine: {maxNumSeqs: 4}
  decode:
    replicas: 3
    gpus: 1
    gpuResource: amd.com/gpu
    resources: {requests: {cpu: 2}, limits: {memory: 8Gi}}
  redis:
    resources: {limits: {memory: 1Gi}}
  ingress: {host: llm.example.com, className: edge, tlsSecretRef: {name: cert}, annotations: {team: search}}
  image: registry.example.com/kvferry:mine
  imagePullPolicy: Always
  imagePullSecrets: [{name: registry}]
  logLevel: debug
