"""Output formats for aggregated data: Prometheus, HTTP, tables, CSV and JSON."""
