"""Discovers runs, tracks them across moves and copies, and reads each byte once."""
