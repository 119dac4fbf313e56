"""Incremental framing for text sources: lines, CSV and JSON that arrive in chunks."""
