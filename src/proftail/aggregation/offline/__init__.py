"""Totals over all of the input, for `report`, without windows, series limits or a clock."""
