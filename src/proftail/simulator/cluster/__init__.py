"""Simulates a training job on several hosts, whose ranks are coupled through their collectives."""
