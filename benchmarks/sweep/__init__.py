"""A sweep of gm over many small architectures. `python -m benchmarks.sweep --help` says how to run it."""
