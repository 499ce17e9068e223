"""Checking a case, a test's model or bare values, and making their candidates."""
