"""The JSON lines that msMonitor writes from inside a running job."""
