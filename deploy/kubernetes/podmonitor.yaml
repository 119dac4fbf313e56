apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: proftail
  labels:
    app.kubernetes.io/name: proftail
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: proftail
  podMetricsEndpoints:
    - port: metrics
      interval: 30s
      basicAuth:
        username: {name: proftail-web, key: username}
        password: {name: proftail-web, key: password}
      relabelings:
        - targetLabel: job
          replacement: proftail
        # Series belong to the node. They outlive this pod, and `pod` in npu_run_info is the job's.
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
        - action: labeldrop
          regex: pod|container|namespace
