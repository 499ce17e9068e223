"""gm's side of a script's processes: asking for a pass, waiting for it, and saying how it has ended."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import select
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from gm.errors import GmError
from gm.run.scripts.script import TEMPORARY
from gm.run.scripts.wire import OVER, POLL_SECONDS, Folder, Job, Reply, command_of, receive, send

SILENCE_SECONDS = 600  # without a step or a line of output, as for a rank
_END_SECONDS = 2  # for the launcher to stop the ranks. One that takes longer is still importing torch
_TO_REPORT = 0.1  # of the time that is left, so that the error has the script's output
_LAST_LINES, _LAST_BYTES = 25, 1 << 14


class ScriptError(GmError):
    """A script has failed, died or hung. The first line says which."""


class ScriptHangs(ScriptError):
    pass


class Processes:
    """The launcher is started by the first pass, and kept for those that have the same variables."""

    def __init__(self, deadline: float | None) -> None:
        """`deadline` is on the clock of `time.monotonic`."""
        self._deadline = deadline and deadline - _TO_REPORT * (deadline - time.monotonic())
        self._stack = contextlib.ExitStack()
        self._env: dict[str, str] | None = None

    def run(self, job: Job, on_step: Callable[[], None]) -> list[Reply]:
        """One reply for each rank. An error of gm's in their processes is raised here."""
        with tempfile.TemporaryDirectory(prefix="gm-script-", ignore_cleanup_errors=True) as name:
            folder, ranks = Folder(Path(name)), range(job.script.processes)
            folder.temporary.mkdir()
            script = job.script.in_folder(str(folder.temporary))
            send(folder.job, dataclasses.replace(job, script=script))
            send(folder.env, {key: script.env[key] for key, value in job.script.env.items() if TEMPORARY in value})
            send(folder.processes, script.processes)
            try:
                self._start(_environment(job)).sendall(os.fsencode(name))
                self._wait(script.name, folder, ranks, on_step)
            except BaseException:
                self.close()
                raise
            replies = {rank: receive(folder.reply(rank)) for rank in ranks if folder.reply(rank).exists()}
            codes, errors = receive(folder.codes), {r: e for r, e in replies.items() if isinstance(e, BaseException)}
            failed = {rank: folder.log(rank) for rank in codes.keys() - replies.keys()}
            failed |= {rank: folder.reply(rank) for rank in errors}
            if failed:  # the first, since the others then lose their connection
                rank = min(failed, key=lambda rank: failed[rank].stat().st_mtime_ns)
                who = f"Rank {rank} of {script.name}" if len(ranks) > 1 else script.name
                raise errors.get(rank) or ScriptError(_with_output(f"{who} {_ending(codes[rank])}", folder.log(rank)))
            if absent := [rank for rank in ranks if rank not in replies]:
                problem = f"Rank {absent[0]} of {script.name} was stopped, as another had crashed after its own end"
                raise ScriptError(_with_output(problem, folder.log(max(codes, key=lambda rank: abs(codes[rank])))))
        return list(replies.values())

    def close(self) -> None:
        self._env = None
        self._stack.close()

    def _start(self, env: dict[str, str]) -> socket.socket:
        if env != self._env:
            self.close()
            self._log = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="gm-script-"))) / "log"
            self._control, theirs = socket.socketpair()
            with theirs, self._log.open("wb") as log:
                launcher = subprocess.Popen(
                    command_of(str(theirs.fileno())),
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            self._stack.callback(_end, launcher, self._control)
            self._env, self._launcher = env, launcher
        return self._control

    def _wait(self, name: str, folder: Folder, ranks: range, on_step: Callable[[], None]) -> None:
        heard, size, steps, news, logs = time.monotonic(), 0, 0, b"", list(map(folder.log, ranks))
        while OVER not in news:
            if self._launcher.poll() is not None:
                problem = f"The process that starts {name} {_ending(self._launcher.returncode)}"
                raise ScriptError(_with_output(problem, self._log))
            news = b""
            with contextlib.suppress(ConnectionError):  # the launcher has died
                news = self._control.recv(1 << 10) if select.select([self._control], [], [], POLL_SECONDS)[0] else b""
            for _ in news.removesuffix(OVER):
                steps += 1
                on_step()
            written = [log for log in logs if log.exists()]
            before, size, now = size, sum(log.stat().st_size for log in written), time.monotonic()
            heard, why = now if news or size != before else heard, None
            if self._deadline is not None and now > self._deadline:
                why = "as the time of `--timeout` was nearly up"
            elif now - heard > SILENCE_SECONDS:
                why = f"after {SILENCE_SECONDS} s without a step or any output"
            if why:
                last = max(written, key=lambda log: log.stat().st_mtime_ns, default=self._log)
                raise ScriptHangs(_with_output(f"{name} was stopped in step {steps}, {why}", last))


def _environment(job: Job) -> dict[str, str]:
    """The order of a set of words is the same in each pass. Ranks get one thread each, as from `torchrun`."""
    defaults = {"PYTHONHASHSEED": "0"} | ({"OMP_NUM_THREADS": "1"} if job.script.processes > 1 else {})
    own = {name: value for name, value in job.script.env.items() if TEMPORARY not in value}
    return defaults | dict(os.environ) | own | ({"CUDA_VISIBLE_DEVICES": ""} if job.device.type == "cpu" else {})


def _end(launcher: subprocess.Popen[bytes], control: socket.socket) -> None:
    control.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        launcher.wait(_END_SECONDS)
    launcher.kill()
    launcher.wait()


def _ending(code: int) -> str:
    if code < 0:
        return f"was killed by {signal.Signals(-code).name}"
    return f"ended with exit code {code}" if code else "left its process at once, as by `os._exit` or `os.exec`"


def _with_output(problem: str, path: Path) -> str:
    with path.open("rb") as log:
        log.seek(max(0, path.stat().st_size - _LAST_BYTES))
        lines = log.read().decode(errors="replace").strip().splitlines()[-_LAST_LINES:]
    return "\n".join([f"{problem}. Its output ends with:", *lines]) if lines else f"{problem}, and printed nothing."
