"""The service: file tailing, scheduling and checkpoints. It is independent of the file formats."""
