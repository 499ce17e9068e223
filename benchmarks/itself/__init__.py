"""Causal models compared with themselves. `python -m benchmarks.itself --help` says how to run it."""
