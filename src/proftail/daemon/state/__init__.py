"""The persistent state: checkpoints, and the counter values that were published."""
