"""What this process is doing with the user's code, for whoever has to tell of it if the process dies or is slow."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from gm.progress import Clock, Stage

_QUIET, _EVERY = 3.0, 0.2  # seconds: until a model's progress is first told, and between two times
_LOG_EVERY = 20.0  # seconds


class Observer:
    def runs(self, name: str | None) -> None:
        """The case or the case file whose code runs from now on. None between them."""

    def hears(self, notice: str) -> None:
        """Something that the user should read now, and not only with the result."""

    def sees(self, name: str | None, stage: Stage) -> None:
        """How far the work on a slow case has come."""


class ProgressLog(Observer):
    """A line now and then, for output that cannot be drawn over."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self._write, self._next = write, 0.0

    def sees(self, name: str | None, stage: Stage) -> None:
        if time.monotonic() >= self._next:
            self._next = time.monotonic() + _LOG_EVERY
            self._write(": ".join(filter(None, [name, stage.text()])))


_observers: list[Observer] = []
_running: list[str | None] = [None]  # a case's check may load case files
_told_at = 0.0


@contextlib.contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


@contextlib.contextmanager
def running(name: str) -> Iterator[None]:
    _running.append(name)
    _tell_what_runs()
    try:
        yield
    finally:
        _running.pop()
        _tell_what_runs()


def notify(notice: str) -> None:
    for observer in _observers:
        observer.hears(notice)


def advance(clock: Clock) -> None:
    global _told_at
    now = time.monotonic()
    if _observers and now - clock.started >= _QUIET and now - _told_at >= _EVERY:
        _told_at, stage = now, clock.stage()
        for observer in _observers:
            observer.sees(_running[-1], stage)


def _tell_what_runs() -> None:
    for observer in _observers:
        observer.runs(_running[-1])
