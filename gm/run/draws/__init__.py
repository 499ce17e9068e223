"""Portable draws: the n-th follows from the generator's seed, n and the shape, on any device, dtype and torch."""
