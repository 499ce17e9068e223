"""The trace: a fingerprint of what enters and leaves each module, in the order of the calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gm.run.hooks import listening
from gm.run.model_parts import ModelParts
from gm.run.runner import Context
from gm.schema import FINGERPRINT_SIZE, Golden
from gm.tensors.fingerprint import fingerprint
from gm.tensors.kinds import is_dense, is_inexact

_MAX_EVENTS = 4_096  # 120 kB; one pass of a 100-layer transformer takes about 3,000
_MAX_TENSORS = 8  # of one output: a feature pyramid has five


@dataclass(frozen=True)
class Event:
    module: str
    leaving: bool


@dataclass(frozen=True)
class Trace:
    modules: dict[str, str]  # name: class
    events: list[Event]
    prints: Tensor  # [event, fingerprint]
    noise: Tensor  # [event, 2]: the largest `distance` that the probes caused; infinite where that is unknown

    @classmethod
    def take(cls, parts: ModelParts, run: Callable[[Sequence[Context]], object]) -> Trace:
        """`run` makes one pass within the contexts that it is given."""
        events: list[Event] = []
        prints: list[Tensor] = []

        def listen(name: str, leaving: bool, value: Any) -> None:
            if len(events) < _MAX_EVENTS:
                events.append(Event(name, leaving))
                prints.append(_print_of(value, _MAX_TENSORS if leaving else 1))

        run([listening(parts, listen)])
        called = {event.module for event in events}
        modules = {name: type(module).__name__ for name, module in parts.modules().items() if name in called}
        stacked = (
            torch.stack([row.cpu() for row in prints]).float() if prints else torch.zeros(0, FINGERPRINT_SIZE).float()
        )
        return cls(modules, events, stacked, torch.full((len(events), 2), math.inf, dtype=torch.float32))

    @classmethod
    def stored_in(cls, golden: Golden) -> Trace | None:
        if "trace/events" not in golden.tensors:
            return None
        names = list(golden.record.modules)
        events = [Event(names[code // 2], bool(code % 2)) for code in golden.tensors["trace/events"].tolist()]
        return cls(golden.record.modules, events, golden.tensors["trace/prints"], golden.tensors["trace/noise"])

    def tensors(self) -> dict[str, Tensor]:
        index = {name: number for number, name in enumerate(self.modules)}
        codes = torch.tensor([2 * index[event.module] + event.leaving for event in self.events], dtype=torch.int16)
        return {"trace/events": codes, "trace/prints": self.prints, "trace/noise": self.noise}

    def with_noise(self, others: Sequence[Trace]) -> Trace:
        """Each event's noise is the most that it moved in the other traces, as far as they made the same calls."""
        noise = torch.full_like(self.noise, -1.0)
        for other in others:
            pairs = zip(self.events, other.events, strict=False)
            same = next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(self.events), len(other.events)))
            noise[:same] = torch.maximum(noise[:same], distance(other.prints[:same], self.prints[:same]).float())
        return Trace(self.modules, self.events, self.prints, torch.where(noise < 0, math.inf, noise))


def distance(first: Tensor, second: Tensor) -> Tensor:
    """For each pair of fingerprints: about the norm of the tensors' difference, and the difference of their norms."""
    moved = first.double() - second.double()
    return torch.stack([moved.square().mean(1).sqrt(), moved[:, 0].abs()], 1)


def _print_of(value: Any, most: int) -> Tensor:
    """Of a module's inputs only the first counts: the others are mostly masks, which would drown it."""
    total = torch.zeros(FINGERPRINT_SIZE, dtype=torch.float64)
    for salt, tensor in zip(range(most), _floats(value, 0), strict=False):
        row = fingerprint(tensor, salt)
        total = total.to(row.device) + row
    return total


def _floats(value: Any, depth: int) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if is_inexact(value) and not value.is_nested and is_dense(value):
            yield value
    elif isinstance(value, (list, tuple, Mapping)) and depth < 4:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _floats(item, depth + 1)
