apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "proftail.labels" . | nindent 4 }}
data:
  proftail.toml: {{ include "proftail.config" . | quote }}
