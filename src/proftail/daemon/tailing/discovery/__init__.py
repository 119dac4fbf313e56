"""Discovers the files of runs under a root, and detects their changes."""
