{{- define "proftail.image" -}}
{{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
{{- end }}

{{- define "proftail.labels" -}}
app.kubernetes.io/name: proftail
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "proftail.config" -}}
{{ .Values.config | default (.Files.Get "files/proftail.toml") }}
{{- end }}

{{/* The name of the Secret with the credentials, or nothing if the chart configures no authentication. */}}
{{- define "proftail.webSecretName" -}}
{{- $enabled := (.Values.authentication).enabled }}
{{- $existingSecret := (.Values.authentication).existingSecret }}
{{- if kindIs "invalid" $enabled }}
{{- $installed := lookup "apps/v1" "DaemonSet" .Release.Namespace .Release.Name }}
{{- $isInstalledWithout := and $installed (not (contains "--web-config-file" (toJson $installed.spec))) }}
{{- $hasOwnWebConfig := regexMatch "(?m)^\\s*web_config_file\\s*=" (include "proftail.config" .) }}
{{- $enabled = or $existingSecret (not (or $isInstalledWithout $hasOwnWebConfig)) }}
{{- end }}
{{- if $enabled }}
{{- $existingSecret | default (printf "%s-web" .Release.Name) }}
{{- end }}
{{- end }}

{{- define "proftail.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
seccompProfile: {type: RuntimeDefault}
{{- end }}
