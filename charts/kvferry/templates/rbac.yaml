{{- $watched := .Values.watchNamespace }}
{{- $kind := ternary "ClusterRole" "Role" (empty $watched) }}
{{- /* These objects may lie outside the release's namespace, so their name includes it. */}}
{{- $name := printf "%s:%s" .Release.Namespace (include "kvferry.name" .) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "kvferry.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kvferry.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name | quote }}
  {{- with $watched }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "kvferry.labels" . | nindent 4 }}
rules:
  - apiGroups: [serving.kvferry.dev]
    resources: [inferenceservices]
    verbs: [get, list, watch]
  - apiGroups: [serving.kvferry.dev]
    resources: [inferenceservices/status]
    verbs: [patch]
  # No finalizer is ever added, but some clusters ask for this right before a child may block its owner's deletion.
  - apiGroups: [serving.kvferry.dev]
    resources: [inferenceservices/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets, services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [controllerrevisions, deployments]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [deployments/scale]
    verbs: [patch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  # A rule may name a kind that is not installed.
  - apiGroups: [gateway.networking.k8s.io]
    resources: [httproutes]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [ingresses, networkpolicies]
    verbs: [get, list, watch, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name | quote }}
  {{- with $watched }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "kvferry.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "kvferry.name" . }}
    namespace: {{ .Release.Namespace | quote }}
