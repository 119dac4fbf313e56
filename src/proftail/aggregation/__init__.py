"""Aggregates batches of executions into immutable snapshots. The caller supplies the current time."""
