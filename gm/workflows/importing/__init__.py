"""Making baselines of files that gm did not write."""
