"""How far a run has come, and the interceptors that go by that."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from gm.run.operators import Call
from gm.run.stream import Crossing, Interceptor, Proceed
from gm.schema import Phase


@dataclass
class Progress:
    step: int = 0
    phase: Phase = "forward"  # `update` lasts from a backward pass to the next call of a module
    is_scaled: bool = False  # a GradScaler has multiplied a loss
    scale: float = 1.0  # by this, since the last backward pass


class Follower(Interceptor):
    """An interceptor that is told how far the run has come."""

    progress = Progress()  # each pass sets its own

    def forward_ends(self, value: Any) -> None:
        """`value` is what is about to be differentiated, or what a step has yielded."""

    def step_ends(self, value: Any) -> None:
        """`value` is what the step has yielded."""


class FirstSteps(Follower):
    """Ends the run after `count` steps."""

    def __init__(self, count: int) -> None:
        self.count = count


class Dating(Follower):
    """Gives each call its step and phase."""

    def operator(self, call: Call, proceed: Proceed) -> Any:
        call.moment = self.progress.step, self.progress.phase
        return proceed(call)


class FirstForward(Follower):
    """Shows `inner` the run up to its first backward pass or yield, as if that were a whole pass."""

    def __init__(self, inner: Interceptor) -> None:
        self._own, self._inner = inner, inner

    def settings(self) -> AbstractContextManager[Any]:
        self._own.values = self.values
        return self._own.settings()

    def operator(self, call: Call, proceed: Proceed) -> Any:
        return self._inner.operator(call, proceed)

    def module(self, crossing: Crossing, value: Any) -> Any:
        return self._inner.module(crossing, value)

    def forward_ends(self, value: Any) -> None:
        inner, self._inner = self._inner, Interceptor()
        inner.result(value)
