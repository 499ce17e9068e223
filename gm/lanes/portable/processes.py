"""Shards as processes of this machine, with or without a launcher in front."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from gm.lanes.portable import LaneError

_GRACE_SECONDS = 5  # for a launcher to pass the signal on and clean up


class Processes:
    def __init__(self, commands: "Sequence[Sequence[str]]", folder: Path, root: Path) -> None:
        self._folder = folder
        self._processes: list[subprocess.Popen[bytes]] = []
        try:
            for shard, command in enumerate(commands, 1):
                self._processes.append(self._start(command, shard, root))
        except BaseException:
            self.cancel()
            raise

    def log(self, shard: int) -> Path:
        return self._folder / f"shard-{shard}.log"

    def ending(self, shard: int) -> "str | None":
        code = self._processes[shard - 1].poll()
        return None if code is None else describe_exit(code)

    def cancel(self) -> None:
        running = [process for process in self._processes if process.poll() is None]
        for process in running:
            signal_group(process, signal.SIGTERM)
        for process in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            signal_group(process, signal.SIGKILL)
            process.poll()

    def _start(self, command: "Sequence[str]", shard: int, root: Path) -> "subprocess.Popen[bytes]":
        with self.log(shard).open("ab") as log:
            try:
                return subprocess.Popen(
                    command, cwd=root, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )
            except OSError as error:
                raise LaneError(
                    f"{command[0]} cannot be started: {error.strerror}. Check the lane's `launcher` and `python`."
                ) from error


def shard_commands(
    launcher: "Sequence[str]", python: str, root: Path, code: Path, run: Path, shards: int
) -> "list[list[str]]":
    command = [*(word.replace("{root}", str(root)) for word in launcher), python, str(code), "supervisor", str(run)]
    return [[*command, str(shard)] for shard in range(1, shards + 1)]


def interpreter(python: str, root: Path) -> str:
    """What a lane's `python` stands for. A link is not followed, since that would leave its virtual environment."""
    if "/" not in python:
        return python
    path = root / Path(python).expanduser()
    return str(path / "bin" / "python" if path.is_dir() else path)


def signal_group(process: "subprocess.Popen[bytes]", number: int) -> None:
    """Signal a process that leads its own session, and whatever it started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"ended with exit code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"was killed by {name}" + " (as happens when memory runs out)" * (name == "SIGKILL")
