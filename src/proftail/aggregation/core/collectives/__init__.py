"""Records the collectives of each rank, and matches them across the ranks of a job."""
