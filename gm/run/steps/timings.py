"""Telling which numbers of a result come from the clock, as a trainer's run time and speed do."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from gm.run.settings import setting

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod")


class _Timing(float):
    """What is computed from one is one too."""

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (float.__float__(self),)


def _marking(function: Callable[..., Any]) -> Callable[..., Any]:
    def marked(*args: Any) -> Any:
        value = function(*args)
        return _Timing(value) if type(value) is float else value

    return marked


for _name in (*_ARITHMETIC, *(f"r{each}" for each in _ARITHMETIC), "neg", "abs", "round"):
    setattr(_Timing, f"__{_name}__", _marking(getattr(float, f"__{_name}__")))


@contextlib.contextmanager
def timings_marked() -> Iterator[None]:
    with setting(time, "time", _marking(time.time)), setting(time, "perf_counter", _marking(time.perf_counter)):
        yield


def is_timing(value: object) -> bool:
    return isinstance(value, _Timing)
