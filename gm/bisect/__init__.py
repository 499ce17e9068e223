"""Finding the first commit, or the first release of a package, that fails a golden."""
