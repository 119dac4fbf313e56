"""The output directories of PyPTO: task timings, joined with the compiled program."""
