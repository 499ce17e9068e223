"""Starting the servers, and sending to them the commands that they can run."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

HERE = Path(__file__).parent
# A server for each, with the variables that it starts with. Importing DVC sets up logging, and gm acts otherwise once
# dynamo is loaded. Most scripts load it, as do gm's launchers of scripts and ranks, which get these variables.
# A command that leaves them unset is forked too: it could get any seed, and only tests marked `gpu` use a GPU.
PRELOADS = {"torch": {}, "dvc": {}, "dynamo": {"CUDA_VISIBLE_DEVICES": "", "PYTHONHASHSEED": "0"}}
SERVERS = "GM_TEST_FORK_SERVERS"  # names the folder of their sockets. Without it, every process is a fresh one
OBJECTS_PER_COLLECTION = 50_000  # with Python's 700, collections take a quarter of the time of a large import
_NOT_PASSED_ON = ("executable", "shell", "preexec_fn", "user", "group", "extra_groups")
_start = subprocess.Popen.__init__


@contextlib.contextmanager
def serving():
    """Within it, every command that can be a fork is one."""
    with (
        servers() as folder,
        mock.patch.dict(os.environ, {SERVERS: folder}),
        mock.patch.object(subprocess.Popen, "__init__", start_as_fork),
    ):
        yield


@contextlib.contextmanager
def servers(*launcher):
    """Gives the folder of their sockets. A launcher's limits, such as those of `setpriv`, bind their forks."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="forks-"))  # short enough for sockets
        for preload in PRELOADS:
            stack.enter_context(_server(folder, preload, launcher))
        yield folder


def start_as_fork(process, args, *positional, **options):
    """In place of `Popen.__init__`, which also reaches the processes that gm starts."""
    folder = os.environ.get(SERVERS)
    if folder and isinstance(args, list | tuple) and not positional and not any(map(options.get, _NOT_PASSED_ON)):
        args = as_fork(args, folder)
    _start(process, args, *positional, **options)


def as_fork(command, folder):
    """The command of its stand-in, if it can have one."""
    preload = preload_for([os.fsdecode(word) for word in command])
    return [sys.executable, "-I", "-S", HERE / "stand_in.py", Path(folder, preload), *command] if preload else command


def preload_for(command):
    match without_options(command[1:]) if command[:1] == [sys.executable] else ():
        case ["-m", "gm" | "pytest", *_] | [_, "supervisor" | "worker", _, _]:
            return "torch"
        case ["-c", code] if "sys.stdin.readline()" in code:  # a worker of xdist
            return "torch"
        case [script, *_] if script.endswith(".py"):
            return "dynamo"
        case ["-m", "gm.forms.ranks.serve" | "gm.diagnosis.fresh_process", *_]:
            return "dynamo"
        case ["-c", code, *_] if "gm.run.scripts.launcher" in code:
            return "dynamo"
        case ["-m", "dvc", *_]:
            return "dvc"
        case ["-c", code, *_] if "from dvc.cli import main" in code:
            return "dvc"
    return None


def without_options(words):
    """Python's arguments after those of its options that a fork can honour."""
    match words:
        case ["-u" | "-B", *rest] | ["-X", "faulthandler", *rest]:
            return without_options(rest)
    return words


@contextlib.contextmanager
def _server(folder, preload, launcher):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(Path(folder, preload)))
        listener.listen()
        server = subprocess.Popen(
            [*launcher, sys.executable, "--", HERE / "server.py", preload, str(listener.fileno())],  # never a fork
            cwd=folder,
            env=os.environ | PRELOADS[preload],
            stdin=subprocess.PIPE,  # closes when this process dies, which ends the server
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    with server:
        try:
            yield
        finally:
            server.kill()
