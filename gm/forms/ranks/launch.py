"""gm's side of the ranks: starting them, giving them jobs, and ending them whatever happens."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gm.errors import GmError
from gm.forms.execute import Product
from gm.forms.ranks import mishaps
from gm.forms.ranks.protocol import POLL_SECONDS, Folder, Job, RankSetup, receive, send
from gm.result import ErrorText

_DEFAULT_SECONDS = 600  # for one job, as NCCL allows one collective
_SHARE_OF_TIME = 0.75  # of what `--timeout` has left: the rest is for the report, and for the case's other forms
_LAST_WORDS_SECONDS = 1  # for stack dumps, for news of a death that made another rank raise, and for ending
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class RankError(GmError):
    """A rank raised, died or hung."""

    def __init__(self, text: ErrorText) -> None:
        super().__init__(text.message)
        self.text = text


class Ranks:
    """Started by the first job, and kept for the next ones, since starting takes longer than most jobs."""

    def __init__(self, order: RankSetup, deadline: float | None) -> None:
        """`deadline` is on the clock of `time.monotonic`."""
        self._order, self._deadline = order, deadline
        self._running: tuple[subprocess.Popen[bytes], Folder] | None = None
        self._jobs = 0

    def run(self, job: Job) -> list[Product]:
        try:
            launcher, folder = self._running = self._running or self._start()
            products = [folder.product(self._jobs, rank) for rank in range(self._order.processes)]
            send(folder.job(self._jobs), job)
            self._jobs += 1
            self._wait(launcher, folder, products)
            return [_taken(path) for path in products]
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._running is None:
            return
        (launcher, folder), self._running, self._jobs = self._running, None, 0
        launcher.terminate()  # it kills the ranks and waits for them, so that none is left as a zombie
        with contextlib.suppress(subprocess.TimeoutExpired):
            launcher.wait(_LAST_WORDS_SECONDS)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(launcher.pid, signal.SIGKILL)  # whatever the ranks started
        launcher.communicate()
        shutil.rmtree(folder.path, ignore_errors=True)

    def _start(self) -> tuple[subprocess.Popen[bytes], Folder]:
        folder = Folder(Path(tempfile.mkdtemp(prefix="gm-ranks-")))
        send(folder.order, self._order)
        env = dict(os.environ, GLOO_SOCKET_IFNAME=_LOOPBACK, NCCL_SOCKET_IFNAME=_LOOPBACK, MASTER_ADDR="127.0.0.1")
        env["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)  # noqa: PTH100
        if not self._order.on_gpus:
            env["CUDA_VISIBLE_DEVICES"] = ""
        with folder.log(None).open("wb") as log:
            launcher = subprocess.Popen(
                [sys.executable, "-u", "-m", "gm.forms.ranks.serve", str(folder.path)],
                env=env,
                stdin=subprocess.PIPE,  # closes when this process dies, which ends the launcher and its ranks
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return launcher, folder

    def _wait(self, launcher: subprocess.Popen[bytes], folder: Folder, products: list[Path]) -> None:
        start = time.monotonic()
        seconds = _DEFAULT_SECONDS if self._deadline is None else _SHARE_OF_TIME * (self._deadline - start)
        while busy := [rank for rank, path in enumerate(products) if not path.exists()]:
            if launcher.poll() is not None or any(folder.error(rank).exists() for rank in busy):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    launcher.wait(_LAST_WORDS_SECONDS)
                raise RankError(mishaps.ending(folder, len(products)))
            if time.monotonic() - start > seconds:
                for rank in busy:
                    with contextlib.suppress(OSError):  # it has not started yet
                        os.kill(receive(folder.pid(rank)), signal.SIGUSR1)
                time.sleep(_LAST_WORDS_SECONDS / 2)
                raise RankError(mishaps.hang(folder, busy, len(products), seconds))
            time.sleep(POLL_SECONDS)


def _taken(path: Path) -> Product:
    product = receive(path)
    path.unlink()
    return product
