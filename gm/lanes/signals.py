"""Putting off an interrupt. Python handles signals in the main thread only."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import cast


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off an interrupt until the block has ended. Its handler runs at once, and only what that raises waits."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    raised: list[BaseException] = []

    def put_off(number: signal.Signals, frame: FrameType | None) -> None:
        try:
            cast("Callable[..., object]", handlers[number])(number, frame)
        except BaseException as interrupt:
            raised.append(interrupt)

    with _handled([number for number, handler in handlers.items() if callable(handler)], put_off):
        yield
    if raised:
        raise raised[0]


@contextlib.contextmanager
def _handled(numbers: Iterable[int], handler: Callable[..., object]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
