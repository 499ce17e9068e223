"""Commands that tests start often (gm, pytest, DVC, scripts, ranks, lanes), as forks of a preloaded Python.

`launch` replaces such a command by `stand_in`, a small real child, which has `server` run it and ends as it ended.
gm itself is never preloaded, so each fork imports the copy that the command would, and in the same order.

Everything else starts as usual: any other command, one with an option such as `-X importtime`, one whose environment
would change an import, and all that a test marked `fresh_processes` or `gpu` starts.
"""
