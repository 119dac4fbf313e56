"""Writes realistic raw captures, at once or incrementally, and records their ground truth."""
