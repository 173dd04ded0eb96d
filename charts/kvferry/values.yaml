# The image of the operator, and of every service that names none. None is published: build the Dockerfile.
image:
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# For the operator's own pod, as [{name: SECRET}].
imagePullSecrets: []
# For services that set no spec.imagePullSecrets, in the same form. Each service's namespace must hold these Secrets.
serviceImagePullSecrets: []

# A mirror of the Hugging Face hub, such as https://hub.example.com, for the operator and for every service.
hubEndpoint: ""

# The one namespace to watch, with rights in no other. Default: all of them.
watchNamespace: ""

logLevel: info

resources:
  requests: {cpu: 50m, memory: 192Mi}
  limits: {memory: 1Gi}

nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podLabels: {}
podAnnotations: {}

# More for the operator's container, as in a pod: HTTPS_PROXY, say, or a private CA with SSL_CERT_FILE.
env: []
volumes: []
volumeMounts: []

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
