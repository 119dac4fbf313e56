"""Builds snapshots of the live state: metric families, and details for the web page."""
