"""The output formats of `report`, `compare`, `dump`, `timeline` and `top`."""
