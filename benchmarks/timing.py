"""Timing several things in one run."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple


class Cost(NamedTuple):
    wall: float
    cpu: float
    peak: int  # bytes of resident memory
    output: str


def medians(contenders, rounds):
    """The median seconds of each function. They take turns, so that a slow spell of the machine hits all alike."""
    times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            start = time.perf_counter()
            contender()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def cost_of(*words, folder, code=0):
    """Run a command, with bytecode cached as pip leaves every package but one that is installed for editing."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, words)), cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=errors
        )
        _, status, usage = os.wait4(process.pid, 0)
        wall, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode != code:
            raise RuntimeError(f"{words} exited with {process.returncode}:\n{output.read()}{errors.read()}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Cost(wall, usage.ru_utime + usage.ru_stime, peak, output.read())


def command(*words, folder):
    return lambda: cost_of(*words, folder=folder)


def show(title, seconds, unit="s"):
    scale = {"s": 1, "ms": 1e3, "us": 1e6}[unit]
    print(f"{title}: " + ", ".join(f"{name} {value * scale:.3g} {unit}" for name, value in seconds.items()), flush=True)
