"""Runs: one pass takes all the steps of a callable that yields, a trainer or a script."""
