"""Finds the ranks that a job waits for, and the cause."""
