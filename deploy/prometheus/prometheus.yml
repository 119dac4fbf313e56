# A whole Prometheus configuration. To extend your own, take `rule_files` and `scrape_configs`.
global:
  scrape_interval: 30s

rule_files:
  - proftail.rules.yml
  # Only for hosts that should always be profiled:
  # - profiling-stopped.rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: proftail # The rules and dashboards select this name.
    basic_auth: # A daemon without authentication, such as the demo, ignores this.
      username: prometheus
      password: REPLACE_ME # The password given to install.sh. Or name its file in `password_file` instead.
    static_configs:
      - targets: ["127.0.0.1:10910"]
    relabel_configs:
      # The host without its port, for joins with other exporters.
      - source_labels: [__address__]
        regex: (.+):\d+
        target_label: node
