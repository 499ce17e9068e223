"""An error in each of gm's functions in turn. One run of a command forks where each is to be raised."""

import collections
import contextlib
import gc
import inspect
import os
import random
import shutil
import sys
from pathlib import Path

import mishaps
import torch

import gm
from gm.run.blame import theirs
from gm.workflows.check import record

GM = Path(gm.__file__).parent
RESTORING = ("run/settings.py", "run/state", "run/placement.py")  # they put back what a pass has changed
_PASSED, _FAILED = 10, 11  # a fork's exit codes


def survivors(box, arguments, places):
    """The functions in these places whose error the command has exited with 0 after, and how many were tried."""
    ours, other = mishaps.PROCESSES.Pipe(duplex=False)
    child = mishaps.start(box, _try_each, arguments, places, other)
    other.close()
    codes = ours.recv()
    child.join()
    assert codes.pop(None) == _PASSED, "a fork fails without any error"
    assert set(codes.values()) <= {_PASSED, _FAILED}, codes
    return [call for call, code in codes.items() if code == _PASSED], len(codes)


def _try_each(box, arguments, places, pipe):
    parent, codes, chance, goldens = os.getpid(), {}, random.Random(0), box.root / "goldens"
    start = shutil.copytree(goldens, box.root.with_name("start"))

    def command(on_call):
        _put_back(start, goldens)
        code = None
        try:
            with _calls(places, on_call) as counts:
                code = box.gm(*arguments).code
        finally:
            if os.getpid() != parent:
                os._exit(_PASSED if code == 0 else _FAILED)
        assert code == 0
        return counts

    def is_fork(name):
        before = shutil.copytree(goldens, box.root.with_name(f"before-{len(codes)}"))
        if not (fork := os.fork()):
            gc.disable()  # a collection would copy every page
            if arguments[0] == "verify":  # measuring a candidate takes most of the time, and comes after the verdict
                record._to_record = lambda _: []
            return True
        codes[name] = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
        _put_back(before, goldens)
        return False

    def inject(code, number):
        if os.getpid() == parent and not codes and is_fork(None):
            sys.settrace(None)
        elif chosen.get(code) == number and is_fork(
            f"{Path(code.co_filename).name}: {code.co_name}, line {code.co_firstlineno}, call {number}"
        ):
            raise RuntimeError("injected")

    box.gm(*arguments).expect(0)  # which fills the caches
    torch.use_deterministic_algorithms(False)  # it imports the compiler, as each fork that diagnoses otherwise would
    chosen = {code: chance.randint(1, count) for code, count in command(lambda *_: None).items()}
    command(inject)
    pipe.send(codes)


def _put_back(copy, folder):
    shutil.rmtree(folder)
    shutil.copytree(copy, folder)


@contextlib.contextmanager
def _calls(places, on_call):
    """Counts the calls of gm's functions in these places, and tells of each."""
    counts = collections.Counter()
    wanted, left_out = (tuple(str(GM / place) for place in each) for each in (places, RESTORING))

    def trace(frame, *_):
        code = frame.f_code
        if code.co_filename.startswith(wanted) and not code.co_filename.startswith(left_out):
            is_function = not code.co_flags & inspect.CO_GENERATOR and not code.co_name.startswith("<")
            if is_function and code is not theirs.__code__:
                counts[code] += 1
                on_call(code, counts[code])

    sys.settrace(trace)
    try:
        yield counts
    finally:
        sys.settrace(None)
