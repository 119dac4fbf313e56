"""Finds regressions and improvements between two profiles, for `compare`."""
