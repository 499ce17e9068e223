"""gm on other projects' kernels. `python -m benchmarks.kernels --help` says how to run it."""
