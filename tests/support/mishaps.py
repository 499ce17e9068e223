"""A gm command in a process of its own, which is killed, or whose disk fills up, at a chosen change of a file."""

import multiprocessing
import multiprocessing.forkserver
import os
import resource
import shutil
import signal
import sys
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from sandbox import Sandbox

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["preloaded"])
WRITERS = ("gm.store.", "gm.workflows.")  # the modules whose changes of files are struck
CHANGES = {"open", "write", "flush", "fsync", "replace", "rename", "unlink", "mkdir", "rmdir"}
# Python's audit events for a change of a file, which show whether WRITERS and CHANGES miss one.
AUDITED = {"open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link", "os.symlink", "os.truncate"}
BYTES_LEFT = 100  # for each file, on the disk that is full


@dataclass
class Outcome:
    code: int  # negative for a signal
    text: str = ""
    points: int = 0  # at which a mishap could have struck
    writers: set[str] = field(default_factory=set)  # the modules that changed a file at such a point
    missed: list[str] = field(default_factory=list)  # changes in the project at which none could


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def keep(root, folder):
    """Copy what a kill would leave now."""
    shutil.copytree(root, folder / f"{len(list(folder.iterdir())):03}", symlinks=True)


def fill_the_disk():
    """The kernel then cuts a write short and fails the next, as it does on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (BYTES_LEFT, resource.RLIM_INFINITY))


def start(box, function, *arguments):
    """Call a function on the sandbox in a fork that has gm imported, this environment and one thread."""
    search_path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, PYTHONPATH=search_path):  # some Pythons do not give the server their sys.path
        multiprocessing.forkserver.ensure_running()
    child = PROCESSES.Process(target=_enter, args=(box.root, dict(os.environ), function, arguments))
    child.start()
    return child


def run(box, arguments, mishap=None, points=()):
    ours, theirs = PROCESSES.Pipe(duplex=False)
    child = start(box, _watched, arguments, mishap, points, theirs)
    theirs.close()
    try:
        outcome = ours.recv()
    except EOFError:
        outcome = None
    child.join()
    return outcome or Outcome(child.exitcode)


def _enter(root, environment, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    function(Sandbox(root), *arguments)


def _watched(box, arguments, mishap, points, pipe):
    sys.dont_write_bytecode, outcome, writer = True, Outcome(0), None

    def watch(frame, event, function):
        """Counts the moments before and after each call that the store makes to change a file."""
        nonlocal writer
        if event[:2] == "c_" and function.__name__ in CHANGES:
            module = _writer(frame)
            writer = module if event == "c_call" else None
            if module and event != "c_exception":
                outcome.points += 1
                if outcome.points in points:
                    mishap()

    def audit(event, details):
        if event in AUDITED and _changes_the_project(box, event, details):
            outcome.writers.add(writer) if writer else outcome.missed.append(f"{event} {details[0]}")

    if mishap is None:
        sys.addaudithook(audit)
    sys.setprofile(watch)
    done = box.gm(*arguments)
    sys.setprofile(None)
    outcome.code, outcome.text = done.code, done.text
    pipe.send(outcome)


def _writer(frame):
    """The module that makes a call, if it is one of WRITERS and the call may change a file."""
    while frame and "pathlib" in frame.f_code.co_filename:
        if frame.f_code.co_name in ("read_bytes", "read_text"):
            return None
        frame = frame.f_back
    module = frame.f_globals["__name__"]
    return module if module.startswith(WRITERS) and frame.f_code.co_name != "read_pointer" else None


def _changes_the_project(box, event, details):
    """Locks, in .dvc/tmp, hold nothing."""
    if isinstance(details[0], int) or (event == "open" and not details[2] & (os.O_WRONLY | os.O_RDWR)):
        return False
    path = Path(os.fsdecode(details[0])).absolute()
    return path.is_relative_to(box.root) and not path.is_relative_to(box.root / ".dvc/tmp")
