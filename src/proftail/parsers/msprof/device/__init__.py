"""Decodes device records: task timings and hardware counters."""
