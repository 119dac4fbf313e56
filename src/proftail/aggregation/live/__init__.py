"""The daemon's live state for its host: series within a budget, sliding windows and baselines."""
