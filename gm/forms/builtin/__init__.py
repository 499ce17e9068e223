"""The built-in forms, one in each file, and what they share. Each file has an `ENGINE`."""
