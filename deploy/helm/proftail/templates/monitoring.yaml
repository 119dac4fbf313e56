{{- if .Values.prometheusOperator.enabled }}
{{- $labels := merge (include "proftail.labels" . | fromYaml) .Values.prometheusOperator.labels }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "proftail.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: 30s
      {{- with include "proftail.webSecretName" . }}
      basicAuth:
        username: {name: {{ quote . }}, key: username}
        password: {name: {{ quote . }}, key: password}
      {{- end }}
      relabelings:
        - {targetLabel: job, replacement: proftail}
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {action: labeldrop, regex: pod|container|namespace}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "files/proftail.rules.yml" | nindent 2 }}
{{- end }}
