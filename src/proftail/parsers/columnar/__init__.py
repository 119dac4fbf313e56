"""Utilities for columnar data in NumPy arrays."""
