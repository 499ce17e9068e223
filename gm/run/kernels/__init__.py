"""Kernels that have a formula: declaring them, choosing which of the two runs, and following their gradients."""
