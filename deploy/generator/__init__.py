"""Generates the Prometheus rules and Grafana dashboards from deploy/monitoring.toml."""
