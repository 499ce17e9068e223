"""Holding a command to its end. Any code that a case calls can end the process, and can choose the exit code 0.

So the command runs in a fork, which writes a journal. The process that was started only waits: it passes signals on,
and ends as the command did if the journal says that the command finished.
"""

from __future__ import annotations

import collections
import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from gm import activity
from gm.cli import journal

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_ECHO_SECONDS = 0.1  # for the fork to confirm a signal: many time slices, and too short for a person to notice


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Run the block in a fork. Enter it before torch is imported, since threads and CUDA do not survive a fork."""
    if not hasattr(os, "fork"):
        yield
        return
    numbers = [number for name in _PASSED_ON if signal.getsignal(number := getattr(signal, name)) != signal.SIG_IGN]
    (reading, writing), (echoes, echoing) = socket.socketpair(), socket.socketpair()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # where a caller has it ignored, no exit code can be read
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # until each side is ready for them
    if fork := os.fork():
        lines: list[bytes] = []
        reader = threading.Thread(target=lambda: lines.extend(reading.makefile("rb")))
        reader.start()
        relay = _SignalRelay(fork, echoes, numbers)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        code = relay.wait()
        writing.shutdown(socket.SHUT_WR)  # processes that a case left behind may hold it open
        reader.join()
        _end(code, journal.Account.of(lines), was_signalled=relay.has_received(-code))
    reading.close()
    echoes.close()
    _echo_signals(echoing.detach())
    descriptor = writing.detach()
    threading.Thread(target=_end_with_watcher, args=(descriptor,), daemon=True).start()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    with activity.observed_by(journal.start(descriptor)):
        try:
            yield
        except BaseException as end:
            journal.note(journal.Finished(end.code if isinstance(end, SystemExit) and isinstance(end.code, int) else 1))
            raise
        journal.note(journal.Finished(0))


class _SignalRelay:
    """Gives the fork each signal once. Ctrl-C reaches the whole process group, and `kill` only this process."""

    def __init__(self, fork: int, echoes: socket.socket, numbers: list[int]) -> None:
        self._fork, self._echoes, self._numbers = fork, echoes, numbers
        self._received, self._echoed = collections.Counter[int](), collections.Counter[int]()
        echoes.setblocking(False)
        for number in numbers:
            signal.signal(number, self._pass_on)

    def wait(self) -> int:
        """The fork's exit code, which is negative for a signal."""
        status = os.waitpid(self._fork, 0)[1]
        for number in self._numbers:
            signal.signal(number, signal.SIG_DFL)
        return os.waitstatus_to_exitcode(status)

    def has_received(self, number: int) -> bool:
        return number in self._received

    def _pass_on(self, number: int, _: object) -> None:
        self._received[number] += 1
        time.sleep(_ECHO_SECONDS)
        with contextlib.suppress(BlockingIOError):
            while numbers := self._echoes.recv(1):
                self._echoed.update(numbers)
        if self._echoed[number] < self._received[number]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._fork, number)


def _echo_signals(descriptor: int) -> None:
    """Python writes the number of each signal that it handles. Those of a case's own forks must not count."""
    nowhere = os.open(os.devnull, os.O_WRONLY | os.O_NONBLOCK)
    os.set_blocking(descriptor, False)
    signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: os.dup2(nowhere, descriptor, inheritable=False))


def _end_with_watcher(descriptor: int) -> None:
    """SIGKILL cannot be passed on. The watcher never writes, so a read returns only once it is gone."""
    with contextlib.suppress(ConnectionError):
        os.read(descriptor, 1)
    os.kill(os.getpid(), signal.SIGKILL)


def _end(code: int, account: journal.Account, *, was_signalled: bool) -> NoReturn:
    """A command that failed has failed, whatever exit code a case's `atexit` function then gives."""
    if account.exit_code is None and not was_signalled:
        from gm.cli.early_end import report_early_end

        report_early_end(account, code)
    if code < 0:
        _die_of(-code)
    os._exit(1 if account.exit_code is None else account.exit_code or code)


def _die_of(number: int) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # or this process's core would replace the fork's
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
