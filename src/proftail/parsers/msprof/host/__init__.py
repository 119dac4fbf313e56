"""Decodes host records: launched tasks and their tensors."""
