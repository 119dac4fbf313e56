{{- $name := include "proftail.webSecretName" . }}
{{- if and $name (not (.Values.authentication).existingSecret) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ quote $name }}
  labels: {{- include "proftail.labels" . | nindent 4 }}
{{- with (lookup "v1" "Secret" .Release.Namespace $name).data }}
data: {{ toJson . }} # An upgrade keeps the password.
{{- else }}
{{- $password := randAlphaNum 32 }}
{{- $hash := htpasswd "prometheus" $password | trimPrefix "prometheus:" }}
data:
  username: {{ b64enc "prometheus" }}
  password: {{ b64enc $password }}
  web.yml: {{ printf "basic_auth_users:\n  prometheus: %s\n" $hash | b64enc }}
{{- end }}
{{- end }}
