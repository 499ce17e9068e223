"""Running pytest in a child process, for the goldens that tests own."""
