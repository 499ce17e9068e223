"""The deep checks: whether a model is still the same function, and whether this device computes it soundly."""
