"""How far the work on one model has come, and about how long the rest will take."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal

PassKind = Literal["float64", "real"]
Plan = dict[PassKind, int]

# The passes that `benchmarks/cost.py --passes` counts, and how long one takes until one of its kind has been timed.
DEEP_CHECK: Plan = {"float64": 2, "real": 1}
RECORDING: Plan = {"float64": 3, "real": 3}
FURTHER_PRECISION: Plan = {"float64": 2, "real": 6}
_COST: dict[PassKind, float] = {"float64": 3.0, "real": 1.0}


@dataclass(frozen=True)
class Stage:
    number: int  # of the pass, from 1
    kind: PassKind
    step: int  # steps of a run that are over, or else calls of the outermost modules
    steps: int | None  # in a whole pass, once one has been made
    is_run: bool
    left: float | None  # seconds

    def text(self) -> str:
        """Such as `pass 3 in float64, step 12 of 50, about 40 s left`."""
        parts = [f"pass {self.number}" + " in float64" * (self.kind == "float64")]
        if self.is_run or (self.steps or self.step) > 1:
            place = f"{'step' if self.is_run else 'call'} {min(self.step + 1, self.steps or self.step + 1)}"
            parts.append(place + (f" of {self.steps}" if self.steps else ""))
        if self.left is not None and self.left >= 1:
            parts.append(f"about {self.left:.0f} s left" if self.left < 100 else f"about {self.left / 60:.0f} min left")
        return ", ".join(parts)


class Clock:
    """It is told of each pass and step."""

    def __init__(self) -> None:
        self.started = self._pass_start = time.monotonic()
        self._seconds: dict[PassKind, list[float]] = defaultdict(list)
        self._planned = Counter[PassKind]()
        self._kind: PassKind = "real"
        self._number = self._step = self._steps = 0
        self.is_run = False

    def expect(self, *plans: Plan) -> None:
        """About so many passes are still to come."""
        self._planned |= sum(map(Counter, plans), Counter())

    def start(self, kind: PassKind) -> None:
        self._planned -= Counter([kind])
        self._kind, self._number, self._step, self._pass_start = kind, self._number + 1, 0, time.monotonic()

    def step(self) -> None:
        self._step += 1

    def end(self) -> None:
        self._seconds[self._kind].append(time.monotonic() - self._pass_start)
        self._steps = max(self._steps, self._step)

    def stage(self) -> Stage:
        now, steps = time.monotonic(), self._steps if self._step <= self._steps > 0 else None
        return Stage(self._number, self._kind, self._step, steps, self.is_run, self._left(now))

    def _left(self, now: float) -> float | None:
        spent, typical = now - self._pass_start, {kind: sum(own) / len(own) for kind, own in self._seconds.items()}
        at_this_pace = spent * self._steps / self._step if 0 < self._step < self._steps else None
        if at_this_pace:
            typical.setdefault(self._kind, at_this_pace)
        if not typical:
            return None
        unit = max(seconds / _COST[kind] for kind, seconds in typical.items())
        typical = {kind: typical.get(kind, unit * cost) for kind, cost in _COST.items()}
        later = sum(count * typical[kind] for kind, count in self._planned.items())
        return max(0.0, (at_this_pace or typical[self._kind]) - spent) + later
