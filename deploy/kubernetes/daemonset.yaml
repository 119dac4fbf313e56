apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: proftail
  labels:
    app.kubernetes.io/name: proftail
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: proftail
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 25% # No surge: two daemons cannot share a state folder.
  template:
    metadata:
      labels:
        app.kubernetes.io/name: proftail
    spec:
      automountServiceAccountToken: false
      # A Service named proftail would set PROFTAIL_* variables, which the daemon reads as settings.
      enableServiceLinks: false
      nodeSelector:
        proftail/enabled: "true"
      tolerations:
        - operator: Exists
          effect: NoSchedule
      containers:
        - name: proftail
          image: proftail:0.3.0
          args:
            - serve
            - --config=/etc/proftail/proftail.toml
            - --state-dir=/var/lib/proftail
            - --web-config-file=/etc/proftail-web/web.yml
          ports:
            - name: metrics
              containerPort: 10910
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
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            # Kubernetes grants capabilities to user 0 only. This one reads the jobs' 0640 files.
            runAsUser: 0
            capabilities:
              drop: [ALL]
              add: [DAC_READ_SEARCH]
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: profiles, mountPath: /var/lib/npu-prof, readOnly: true}
            - {name: state, mountPath: /var/lib/proftail}
            - {name: config, mountPath: /etc/proftail, readOnly: true}
            - {name: web, mountPath: /etc/proftail-web, readOnly: true}
      volumes:
        - name: profiles
          hostPath: {path: /var/lib/npu-prof, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/proftail, type: DirectoryOrCreate}
        - name: config
          configMap: {name: proftail}
        # Create this Secret first, as docs/kubernetes.md shows.
        - name: web
          secret: {secretName: proftail-web, items: [{key: web.yml, path: web.yml}]}
