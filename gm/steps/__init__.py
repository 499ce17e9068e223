"""The deep checks of a run of steps, in which the float64 reference carries the verdict."""
