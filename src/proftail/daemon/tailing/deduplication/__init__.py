"""Keeps an execution from counting twice when several inputs contain it."""
