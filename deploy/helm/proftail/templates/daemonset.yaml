{{- $secretName := include "proftail.webSecretName" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "proftail.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "proftail.labels" . | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 25% # No surge: two daemons cannot share a state folder.
  template:
    metadata:
      labels: {{- include "proftail.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "proftail.config" . | sha256sum | quote }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: proftail
          image: {{ include "proftail.image" . }}
          args:
            - serve
            - --config=/etc/proftail/proftail.toml
            - --state-dir=/var/lib/proftail
            {{- if $secretName }}
            - --web-config-file=/etc/proftail-web/web.yml
            {{- end }}
          ports:
            - name: metrics
              containerPort: 10910
              {{- if .Values.hostPort }}
              hostPort: 10910
              {{- end }}
          startupProbe:
            httpGet: {path: /-/healthy, port: metrics}
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /-/healthy, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /-/ready, port: metrics}
            timeoutSeconds: 10
          resources: {{ toJson .Values.resources }}
          securityContext:
            runAsUser: 0
            capabilities: {drop: [ALL], add: [DAC_READ_SEARCH]}
            {{- include "proftail.confined" . | nindent 12 }}
          volumeMounts:
            - {name: profiles, mountPath: /var/lib/npu-prof, readOnly: true}
            - {name: state, mountPath: /var/lib/proftail}
            - {name: config, mountPath: /etc/proftail, readOnly: true}
            {{- if $secretName }}
            - {name: web, mountPath: /etc/proftail-web, readOnly: true}
            {{- end }}
        {{- if .Values.prune.enabled }}
        - name: prune
          image: {{ include "proftail.image" . }}
          # A CronJob would visit one node. As process 1, the shell needs the trap to be stopped.
          command:
            - sh
            - -c
            - trap exit TERM; while :; do sleep "$0" & wait; proftail "$@" & wait; done
            - {{ int .Values.prune.intervalSeconds | quote }}
          args:
            - prune
            - --config=/etc/proftail/proftail.toml
            - --state-dir=/var/lib/proftail
            {{- range .Values.prune.args }}
            - {{ quote . }}
            {{- end }}
          resources: {{ toJson .Values.prune.resources }}
          securityContext:
            runAsUser: 0
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE, FOWNER, LEASE]}
            {{- include "proftail.confined" . | nindent 12 }}
          volumeMounts:
            - {name: profiles, mountPath: /var/lib/npu-prof}
            - {name: state, mountPath: /var/lib/proftail, readOnly: true}
            - {name: config, mountPath: /etc/proftail, readOnly: true}
        {{- end }}
      volumes:
        - name: profiles
          hostPath: {path: {{ quote .Values.profilesPath }}, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: {{ quote .Values.statePath }}, type: DirectoryOrCreate}
        - name: config
          configMap: {name: {{ quote .Release.Name }}}
        {{- if $secretName }}
        - name: web
          secret: {secretName: {{ quote $secretName }}, items: [{key: web.yml, path: web.yml}]}
        {{- end }}
