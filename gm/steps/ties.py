"""A run's decisions, step by step. Those that training makes by the million, in ReLUs and pools, are kept small."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gm.run.decisions import Decisions, Replay, Sites, kind_of
from gm.run.operators import Call
from gm.run.steps.progress import Follower
from gm.run.stream import Interceptor, Proceed
from gm.tensors.kinds import comparable, is_float8

_ON_DEVICE = 1 << 16  # elements: waiting for the device to hand over fewer costs more than their memory


@dataclass
class StepDecisions:
    small: dict[Hashable, tuple[str, Tensor]] = field(default_factory=dict)  # by site: its place, and what it chose
    others: Decisions = field(default_factory=Decisions)

    def first_other(self, other: StepDecisions) -> str | None:
        """The place of a decision that fell otherwise in another pass."""
        for site, (place, chosen) in self.small.items():
            if site in other.small and not torch.equal(chosen.cpu(), other.small[site][1].cpu()):
                return place
        for site, kept in self.others.taken.items():
            theirs = other.others.taken.get(site, kept)
            if kept and not torch.equal(_choice(kept[-1]), _choice(theirs[-1])):
                return "a decision"
        return None


class Ties(Follower):
    """Takes the decisions of the steps that it is given, and keeps those of the steps after them."""

    def __init__(self, given: Sequence[StepDecisions] = ()) -> None:
        self.steps, self._given = list(given), len(given)
        self._step, self._sites, self._others = -1, Sites(), Interceptor()

    def operator(self, call: Call, proceed: Proceed) -> Any:
        if not kind_of(call):
            return proceed(call)
        name, kept = call.operator.name, self._current()
        if name != "threshold_backward" and "max_pool" not in name:
            return self._others.operator(call, proceed)
        site = self._sites.of(call)
        if self._step >= self._given:
            result = proceed(call)
            chosen = result[1].int() if "max_pool" in name else call.args[1] > call.args[2]
            place = call.place
            kept.small[site] = place, chosen if chosen.numel() <= _ON_DEVICE else chosen.cpu()
            return result
        if site not in kept.small:
            return proceed(call)
        chosen = kept.small[site][1].to(call.args[0].device)
        if "max_pool" in name:
            result = proceed(call)
            result[1].copy_(chosen)
            return result
        return proceed(call.with_argument(1, chosen.to(call.args[1].dtype)).with_argument(2, 0))

    def at(self, step: int) -> StepDecisions:
        self.steps += [StepDecisions() for _ in range(step + 1 - len(self.steps))]
        return self.steps[step]

    def _current(self) -> StepDecisions:
        kept = self.at(self.progress.step)
        if self._step != self.progress.step:
            self._step, self._sites = self.progress.step, Sites()
            self._others = Replay(kept.others) if self._step < self._given else kept.others
        return kept


def _choice(kept: Tensor) -> Tensor:
    """Of a gate, the value that it looked at is kept, and its side of 0 or of a whole number decides."""
    return comparable(kept).floor() if kept.is_floating_point() and not is_float8(kept) else comparable(kept)
