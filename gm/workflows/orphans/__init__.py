"""Goldens that nothing checks: reporting them, matching them to a renamed case, and finding those that can go."""
