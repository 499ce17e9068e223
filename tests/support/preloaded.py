"""What the processes of `mishaps` have imported before they fork. Nothing here may start threads or CUDA."""

import gc
import importlib
import pkgutil

import filelock  # noqa: F401
import numpy.random  # noqa: F401
import pytest  # noqa: F401
import sandbox

import gm

for module in pkgutil.walk_packages(gm.__path__, "gm."):
    if module.name.startswith(("gm.cli.", "gm.workflows.", "gm.report.", "gm.diagnosis.", "gm.lanes.dispatch")):
        importlib.import_module(module.name)
sandbox.command_line()
gc.freeze()  # a collection in a fork would copy every page
