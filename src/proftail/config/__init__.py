"""Declarations of the settings, their converters, and the loader for flags, variables and TOML files."""
