"""The probes: each runs a model again with only its rounding changed."""
