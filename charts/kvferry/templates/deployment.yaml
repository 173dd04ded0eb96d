apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "kvferry.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kvferry.labels" . | nindent 4 }}
spec:
  # There is no leader election, so two operators must never run at once. Services go on serving without one,
  # but are not scaled.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "kvferry.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "kvferry.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "kvferry.name" . }}
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ include "kvferry.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [operator]
          env:
            - {name: KVFERRY_IMAGE, value: {{ include "kvferry.image" . | quote }}}
            - {name: KVFERRY_IMAGE_PULL_POLICY, value: {{ .Values.image.pullPolicy }}}
            - {name: KVFERRY_LOG_LEVEL, value: {{ .Values.logLevel }}}
            - {name: KVFERRY_HEALTH_PORT, value: "8080"}
            {{- with .Values.serviceImagePullSecrets }}
            - {name: KVFERRY_SERVICE_PULL_SECRETS, value: "{{ range $index, $secret := . }}{{ if $index }} {{ end }}{{ $secret.name }}{{ end }}"}
            {{- end }}
            {{- with .Values.hubEndpoint }}
            - {name: KVFERRY_HUB_ENDPOINT, value: {{ quote . }}}
            {{- end }}
            {{- with .Values.watchNamespace }}
            - {name: KVFERRY_NAMESPACE, value: {{ quote . }}}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: health, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 20
            timeoutSeconds: 10
          resources: {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
