"""Deletes the runs that the daemon's checkpoint records as fully read."""
