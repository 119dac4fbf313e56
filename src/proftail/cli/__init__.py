"""The command-line interface: argument parsing, output and exit status."""
