"""Forms of a run of steps."""
