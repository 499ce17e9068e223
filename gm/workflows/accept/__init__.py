"""Reviewing, accepting and rejecting candidates."""
