"""One module per dashboard. Each module's `build_dashboard` returns the JSON."""
