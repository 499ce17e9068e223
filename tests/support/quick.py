"""The plugin behind `make quick`: it runs each test that starts no Python process and has none of the marks below."""

import multiprocessing.process
import os
import subprocess
import sys

import pytest

LEFT_OUT = ("slow", "extras", "gpu", "hub", "fresh_processes")


def pytest_collection_modifyitems(config, items):
    left_out = {item for item in items if any(map(item.get_closest_marker, LEFT_OUT))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    """A test is skipped at the moment that it would start Python, so none needs a mark for that."""
    start = subprocess.Popen.__init__

    def skip(*_):
        pytest.skip("starts a Python process, so it is left to `make test`")

    def start_unless_python(process, args, *positional, **options):
        if isinstance(args, list | tuple) and sys.executable in map(str, args):
            skip()
        start(process, args, *positional, **options)

    monkeypatch.setattr(subprocess.Popen, "__init__", start_unless_python)
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", skip)
    monkeypatch.setattr(os, "forkpty", skip)
