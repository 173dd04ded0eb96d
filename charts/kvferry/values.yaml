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

# A ConfigMap that holds files/dashboard.json. Grafana's dashboard sidecar looks for this label.
dashboard:
  enabled: true
  labels: {grafana_dashboard: "1"}

# These two need the Prometheus Operator. Give them the labels that your Prometheus selects, such as {release: NAME}.
podMonitor:
  enabled: false
  labels: {}
  interval: 15s
prometheusRule:
  enabled: false
  labels: {}
