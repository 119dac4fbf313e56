"""Aggregation primitives that the daemon, `report` and `compare` share."""
