"""Opens profiling windows in running jobs. It has one module for each trigger, and their shared code."""
