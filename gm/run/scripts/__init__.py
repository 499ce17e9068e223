"""Programs that know nothing of gm. Each pass is a new process, in which the usual interceptors follow the program."""
