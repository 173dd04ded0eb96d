{{- define "kvferry.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{- define "kvferry.selector" -}}
app.kubernetes.io/name: kvferry-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvferry.labels" -}}
{{ include "kvferry.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "kvferry.image" -}}
{{- $repository := required "no kvferry image is published: build the Dockerfile, push it, and pass --set image.repository=REGISTRY/kvferry" .Values.image.repository -}}
{{- if regexMatch "[:@][^/]*$" $repository -}}
{{ $repository }}
{{- else -}}
{{ $repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}
{{- end }}
