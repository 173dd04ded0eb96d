# A model that is already in the cluster, in the folder smollm2 of a claim that several pods can mount.
apiVersion: serving.kvferry.dev/v1alpha1
kind: InferenceService
metadata:
  name: local
spec:
  model:
    name: smollm2
    volume:
      persistentVolumeClaim: {claimName: models}
    path: smollm2
