"""Forms that run in several processes."""
