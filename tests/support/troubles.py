"""Small cases that misbehave on demand, for the tests of workers and lanes."""

import os
import subprocess
import sys
import time

import psutil

CASES = """
import ctypes, os, pathlib, signal, time

NOTES = pathlib.Path(__file__).parent.parent.parent


def misbehave(how):
    if how == "segfault":
        ctypes.string_at(0)
    if how == "exit":
        os._exit(0)
    if how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "shard killed":
        os.kill(os.getppid(), signal.SIGKILL)
    if how == "poison":
        torch.ones = None
        raise RuntimeError("poisoned")
    held = b"x" * 1_500_000_000 if how == "memory" else None
    (NOTES / "hanging").write_text(str(os.getpid()))
    time.sleep(150)
    os._exit(1)


def declare(name):
    @gm.case(name=name)
    def case():
        with (NOTES / "built").open("a") as built:
            print(name, file=built)
        if (NOTES / f"trouble-{name}").exists():
            misbehave((NOTES / f"trouble-{name}").read_text())
        layers = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 8))
        return gm.seeded(layers, seed=ord(name)).eval(), gm.randn(32, 64)


for name in "abcd":
    declare(name)
"""
PATIENCE = 180  # seconds; only a broken test waits this long


def add_lanes(project, text):
    project.write("pyproject.toml", text)


def trouble(project, case, how):
    path = project.root.parent / f"trouble-{case}"
    path.write_text(how) if how else path.unlink()


def built(project):
    """The cases that were built since the last call."""
    path = project.root.parent / "built"
    names = sorted(path.read_text().split()) if path.exists() else []
    path.unlink(missing_ok=True)
    return names


def statuses(done):
    return {result["case"]: result["status"] for result in done.results}


def stored_bytes(project):
    return {path.relative_to(project.root): path.read_bytes() for path in project.root.glob("goldens/[!.]*/*.safet*")}


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return found


def start_until_it_hangs(project, *arguments):
    """gm as a process, and the id of the worker that hangs."""
    start = "import signal, gm.cli; signal.signal(signal.SIGINT, signal.default_int_handler); gm.cli.main()"
    caller = subprocess.Popen(
        [sys.executable, "-c", start, *arguments], cwd=project.root, env=os.environ, stdout=subprocess.PIPE, text=True
    )
    note = project.root.parent / "hanging"
    wait_for(lambda: caller.poll() is not None or (note.exists() and note.read_text()))
    return caller, int(note.read_text())


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
