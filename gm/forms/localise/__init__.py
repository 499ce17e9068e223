"""Naming the module in which a form departs from the eager model."""
