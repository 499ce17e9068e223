"""A gm command in a process of its own, which is killed, or whose disk fills up, at a chosen change of a file."""

import multiprocessing
import os
import resource
import signal
import sys
from dataclasses import dataclass

import torch
from sandbox import Sandbox

# A fork of a process that has imported torch starts in milliseconds.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["torch._dynamo", "gm.cli", "gm.workflows.check.suite", "gm.workflows.accept.apply", "sandbox"]
)
CHANGES = {"open", "write", "flush", "fsync", "replace", "rename", "unlink", "mkdir", "rmdir"}
BYTES_LEFT = 100  # for each file, on the disk that is full


@dataclass
class Outcome:
    code: int  # negative for a signal
    text: str = ""
    points: int = 0  # at which a mishap could have struck


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_the_disk():
    """The kernel then cuts a write short and fails the next, as it does on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (BYTES_LEFT, resource.RLIM_INFINITY))


def run(box, arguments, mishap=None, point=None):
    ours, theirs = PROCESSES.Pipe(duplex=False)
    child = PROCESSES.Process(target=_child, args=(box.root, arguments, dict(os.environ), mishap, point, theirs))
    child.start()
    theirs.close()
    try:
        outcome = ours.recv()
    except EOFError:
        outcome = None
    child.join()
    return outcome or Outcome(child.exitcode)


def _child(root, arguments, environment, mishap, point, pipe):
    os.environ.update(environment)
    torch.set_num_threads(1)
    sys.dont_write_bytecode, seen = True, 0

    def watch(frame, event, function):
        """Counts the moments before and after each call that the store makes to change a file."""
        nonlocal seen
        if event in ("c_call", "c_return") and function.__name__ in CHANGES and _is_a_write_of_the_store(frame):
            seen += 1
            if seen == point:
                mishap()

    sys.setprofile(watch)
    done = Sandbox(root).gm(*arguments)
    sys.setprofile(None)
    pipe.send(Outcome(done.code, done.text, seen))


def _is_a_write_of_the_store(frame):
    while frame and "pathlib" in frame.f_code.co_filename:
        if frame.f_code.co_name in ("read_bytes", "read_text"):
            return False
        frame = frame.f_back
    is_ours = frame.f_globals["__name__"].startswith(("gm.store", "gm.workflows"))
    return is_ours and frame.f_code.co_name != "read_pointer"
