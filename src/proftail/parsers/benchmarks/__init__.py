"""Parsers for the results of the benchmark tools: TTK, the CATLASS tuner and PyPTO."""
