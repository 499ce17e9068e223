"""How signals reach a run in lanes. Python handles them in the main thread only."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator


def signals_interrupt() -> contextlib.AbstractContextManager[None]:
    """A cancelled CI job or a closed terminal ends the shards as Ctrl-C does. `nohup` keeps its meaning."""
    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    return _handled(fatal, signal.default_int_handler)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off an interrupt until the block has ended."""
    raising = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if callable(signal.getsignal(n))]
    received: list[int] = []
    with _handled(raising, lambda number, _: received.append(number)):
        yield
    if received:
        signal.raise_signal(received[0])


@contextlib.contextmanager
def _handled(numbers: Iterable[int], handler: Callable[..., object]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
