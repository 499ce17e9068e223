"""Goldens over time: log, diff and restore."""
