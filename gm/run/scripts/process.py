"""Starting the process of a pass, and ending it and its children whatever happens."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from gm.errors import GmError
from gm.run.blame import GM
from gm.run.scripts.wire import JOB, LOG, REPLY, Job, Reply, receive, send

SILENCE_SECONDS = 600  # without a step or a line of output, as for a rank
_POLL_SECONDS = 0.05
_EXIT_SECONDS = 5  # after its reply, for what it has left to do at exit
_LAST_LINES, _LAST_BYTES = 25, 1 << 14
# It gets the same gm as this process, and the script no other change of its `sys.path`.
_START = """
import sys
sys.path[0] = sys.argv.pop(1)
import gm
del sys.path[0]
from gm.run.scripts.serve import main
main()
"""


class ScriptError(GmError):
    """A script has failed, died or hung. The first line says which."""


class ScriptHangs(ScriptError):
    pass


def in_a_process(job: Job, on_step: Callable[[], None], deadline: float | None) -> Reply:
    """`deadline` is on the clock of `time.monotonic`. An error of gm's in that process is raised here."""
    with tempfile.TemporaryDirectory(prefix="gm-script-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "tmp").mkdir()
        script = job.script.in_folder(str(folder / "tmp"))
        send(folder / JOB, dataclasses.replace(job, script=script))
        env = os.environ | script.env | ({"CUDA_VISIBLE_DEVICES": ""} if job.device.type == "cpu" else {})
        ours, lifeline = socket.socketpair()
        with ours, lifeline, (folder / LOG).open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, str(Path(GM).parent), name, str(lifeline.fileno())],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lifeline.fileno()],
                start_new_session=True,
            )
            try:
                silence = _wait(process, folder, ours, on_step, deadline)
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)  # also what it has started
                process.wait()
        if silence is not None:
            raise ScriptHangs(_with_output(f"{script.name} was stopped, {silence}", folder))
        if not (folder / REPLY).exists():
            raise ScriptError(_with_output(f"{script.name} {_ending(process.returncode)}", folder))
        reply = receive(folder / REPLY)
    if isinstance(reply, Exception):
        raise reply
    return reply


def _wait(
    process: subprocess.Popen[bytes],
    folder: Path,
    steps: socket.socket,
    on_step: Callable[[], None],
    deadline: float | None,
) -> str | None:
    """Why it has to be stopped, if it has."""
    heard, size = time.monotonic(), 0
    while process.poll() is None and not (folder / REPLY).exists():
        news = steps.recv(1 << 10) if select.select([steps], [], [], _POLL_SECONDS)[0] else b""
        for _ in news:
            on_step()
        before, size, now = size, (folder / LOG).stat().st_size, time.monotonic()
        heard = now if news or size != before else heard
        if deadline is not None and now > deadline:
            return "as the time of `--timeout` was nearly up"
        if now - heard > SILENCE_SECONDS:
            return f"after {SILENCE_SECONDS} s without a step or any output"
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_SECONDS)
    return None


def _ending(code: int) -> str:
    if code < 0:
        return f"was killed by {signal.Signals(-code).name}"
    return f"ended with exit code {code}" if code else "left its process at once, as by `os._exit` or `os.exec`"


def _with_output(problem: str, folder: Path) -> str:
    with (folder / LOG).open("rb") as log:
        log.seek(max(0, (folder / LOG).stat().st_size - _LAST_BYTES))
        lines = log.read().decode(errors="replace").strip().splitlines()[-_LAST_LINES:]
    return "\n".join([f"{problem}. Its output ends with:", *lines]) if lines else f"{problem}, and printed nothing."
