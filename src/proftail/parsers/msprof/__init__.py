"""Parses the raw files of a `PROF_*` directory."""
