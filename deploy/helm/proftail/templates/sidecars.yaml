{{- if .Values.workloads }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-sidecars
  labels: {{- include "proftail.labels" . | nindent 4 }}
data:
  {{- range $name, $own := .Values.workloads }}
  {{ quote $name }}: |
    {{- include "proftail.sidecar" (dict "root" $ "workload" $name "own" $own) | trim | nindent 4 }}
  {{- end }}
{{- end }}
