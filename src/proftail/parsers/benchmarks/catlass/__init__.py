"""Results of mstuner_catlass, the CATLASS tiling tuner."""
