# The image of the operator, and of every service that names none. None is published: build the Dockerfile.
image:
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# For the operator's own pod, as [{name: SECRET}]. A service has its own spec.imagePullSecrets.
imagePullSecrets: []

# The one namespace to watch, with rights in no other. Default: all of them.
watchNamespace: ""

logLevel: info

resources:
  requests: {cpu: 50m, memory: 192Mi}
  limits: {memory: 1Gi}

nodeSelector: {}
tolerations: []
