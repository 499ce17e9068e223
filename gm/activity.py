"""What this process is doing with the user's code, for whoever has to tell of it if the process dies or is slow."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


class Observer:
    def runs(self, name: str | None) -> None:
        """The case or the case file whose code runs from now on. None between them."""

    def hears(self, notice: str) -> None:
        """Something that the user should read now, and not only with the result."""


_observers: list[Observer] = []
_running: list[str | None] = [None]  # a case's check may load case files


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


def _tell_what_runs() -> None:
    for observer in _observers:
        observer.runs(_running[-1])
