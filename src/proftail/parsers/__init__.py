"""Decodes bytes into batches of timed kernels. Parsers read no clock, and open no file except a database."""
