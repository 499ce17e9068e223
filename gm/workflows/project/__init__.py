"""The project as a whole: setting it up, its status, its remote, and pruning."""
