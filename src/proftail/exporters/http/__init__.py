"""The daemon's HTTP server and its JSON API."""
