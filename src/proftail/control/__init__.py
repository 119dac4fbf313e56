"""Code that modifies the host: profiling windows and run deletion. The daemon never imports it."""
