"""Recording: how far rounding alone moves a model, and the golden that holds those limits."""
