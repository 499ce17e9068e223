"""Running a callable that yields: one pass is a whole run of steps."""
