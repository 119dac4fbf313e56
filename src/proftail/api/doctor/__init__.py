"""The run information and checks of `proftail doctor`."""
