"""What the commands and the pytest plugin do: run, select, compare, diagnose, candidate, accept."""

CHILD_REQUEST_VARIABLE = "GM_PYTEST_REQUEST"  # names the file in which the command line tells the plugin what to do
