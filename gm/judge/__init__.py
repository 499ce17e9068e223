"""The deep checks: whether a program is still the same function, and whether this device computes it soundly."""
