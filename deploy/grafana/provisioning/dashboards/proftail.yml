apiVersion: 1
providers:
  - name: proftail
    folder: proftail
    type: file
    options:
      path: /var/lib/grafana/dashboards/proftail
