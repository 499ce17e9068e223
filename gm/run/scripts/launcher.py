"""The process that starts a script's passes as forks of itself, which share its import of torch and nothing else.

Its argument is a socket to gm. It gets the folder of each pass there, and answers with a newline when that is over.
Once gm closes the socket or dies, it ends with all that it has started.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import os
import select
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
import torch

from gm.run.scripts.serve import serve
from gm.run.scripts.wire import OVER, POLL_SECONDS, Folder, command_of, receive, send

_EXIT_SECONDS = 5  # after its reply or another rank's failure, for what a rank has left to do at exit
_ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def main() -> None:
    """With a folder and a rank as further arguments, this is that rank."""
    if hasattr(torch, "compile"):
        importlib.import_module("torch._dynamo")  # or gm could not tell it to run eagerly
    control = socket.socket(fileno=int(sys.argv[1]))
    if len(sys.argv) > 2:
        return serve(Folder(Path(sys.argv[2])), int(sys.argv[3]), control)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1, 0, 0, 0)
    gc.freeze()  # or each fork's collections would walk, and so copy, all that torch has made
    with contextlib.suppress(ConnectionError):
        while name := control.recv(1 << 16):
            folder, ranks = Folder(Path(os.fsdecode(name))), list[int]()
            for rank, env in enumerate(_environments(receive(folder.env), receive(folder.processes))):
                if not (pid := os.fork()):
                    return _become(folder, rank, env, control)
                ranks.append(pid)
            send(folder.codes, _wait(ranks, folder, control))
            control.sendall(OVER)
    os._exit(0)


def _environments(own: dict[str, str], count: int) -> list[dict[str, str]]:
    """Several ranks get those of `torchrun --standalone`."""
    if count == 1:
        return [own]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GROUP_RANK": "0"}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(count))
    shared |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK)
    shared |= {"GROUP_WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "gm", "TORCHELASTIC_RESTART_COUNT": "0"}
    return [shared | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)) | own for rank in range(count)]


def _become(folder: Folder, rank: int, env: dict[str, str], control: socket.socket) -> None:
    """A fork cannot use a GPU on macOS, or if an import has started CUDA."""
    os.setsid()
    os.environ.update(env)
    with folder.log(rank).open("wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    if sys.platform != "linux" or torch.cuda._is_in_bad_fork():
        os.execv(sys.executable, command_of(str(control.fileno()), str(folder.path), str(rank)))
    serve(folder, rank, control)


def _wait(ranks: list[int], folder: Folder, control: socket.socket) -> dict[int, int]:
    """The exit codes of the ranks that have ended by themselves. Once one has failed, the others would wait forever."""
    codes, end = dict[int, int](), float("inf")
    while len(codes) < len(ranks) and time.monotonic() < end and not select.select([control], [], [], POLL_SECONDS)[0]:
        for rank in set(range(len(ranks))) - codes.keys():
            if (ended := os.waitpid(ranks[rank], os.WNOHANG))[0]:
                codes[rank] = os.waitstatus_to_exitcode(ended[1])
        has_reply = [folder.reply(rank).exists() for rank in range(len(ranks))]
        if all(has_reply) or any(code or not has_reply[rank] for rank, code in codes.items()):
            end = min(end, time.monotonic() + _EXIT_SECONDS)
    for pid in ranks:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)  # with what it has started
    while left := psutil.Process().children(recursive=True):  # also those in a session of their own, as torchrun's are
        for each in left:
            with contextlib.suppress(psutil.Error):
                each.kill()
        if psutil.wait_procs(left, _EXIT_SECONDS)[1]:
            break
    return codes
