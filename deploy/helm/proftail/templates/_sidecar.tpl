{{/* A strategic merge patch for a Job, Deployment or StatefulSet. */}}
{{- define "proftail.sidecar" -}}
{{- $own := mergeOverwrite (deepCopy .root.Values.sidecar) .own }}
{{- if not (regexMatch "^[a-z0-9][a-z0-9.-]*$" .workload) }}
{{- fail (printf "workloads.%s: use only a-z, 0-9, . and - in the name" .workload) }}
{{- end }}
spec:
  template:
    spec:
      {{- with .root.Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      initContainers:
        - name: proftail-window
          restartPolicy: Always # A sidecar: it ends with the job, and its own end stops nothing.
          image: {{ include "proftail.image" .root }}
          args:
            - window
            - --control-dir=/proftail/control
            - --output=/proftail/profiles
            - --min-free=20% # By default the kubelet evicts pods below 10% or 15%.
            {{- range $own.args }}
            - {{ quote . }}
            {{- end }}
          {{- if not $own.bestEffort }}
          {{- $limits := merge (dict) (($own.resources).limits | default (dict)) (dict "cpu" "250m" "memory" "512Mi") }}
          resources: {{ toJson (dict "requests" $limits "limits" $limits) }}
          {{- end }}
          securityContext:
            {{- if not (kindIs "invalid" $own.runAsUser) }}
            runAsUser: {{ int $own.runAsUser }}
            {{- end }}
            capabilities: {drop: [ALL]}
            {{- include "proftail.confined" . | nindent 12 }}
          {{- include "proftail.mounts" (dict "workload" .workload "shmVolume" $own.shmVolume) | nindent 10 }}
      containers:
        - name: {{ required (printf "workloads.%s: name the job's container" .workload) $own.container | quote }}
          {{- include "proftail.mounts" (dict "workload" .workload) | nindent 10 }}
            - {name: PROF_CONFIG_PATH, value: /proftail/control}
            {{- range $name, $value := $own.env }}
            - {name: {{ quote $name }}, value: {{ quote $value }}}
            {{- end }}
      volumes:
        - {name: proftail-control, emptyDir: {}}
        - name: proftail-profiles
          hostPath: {path: {{ quote .root.Values.profilesPath }}, type: DirectoryOrCreate}
{{- end }}

{{- define "proftail.mounts" -}}
volumeMounts:
  - {name: proftail-control, mountPath: /proftail/control}
  - name: proftail-profiles
    mountPath: /proftail/profiles
    subPathExpr: {{ .workload }}/$(POD_NAMESPACE)/$(POD_NAME)
  {{- with .shmVolume }}
  - {name: {{ quote . }}, mountPath: /dev/shm}
  {{- end }}
env:
  - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
{{- end }}
