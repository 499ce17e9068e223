"""The trace: a fingerprint of what enters and leaves each module, in the order of the calls.

In a backward pass a module's output gradient enters it, and its input gradient leaves it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gm.run.boundary import tensors_at
from gm.run.model_parts import ModelParts
from gm.run.runner import Context
from gm.run.settings import without_fused_transformer
from gm.run.stream import Crossing, Interceptor
from gm.schema import FINGERPRINT_SIZE, Golden
from gm.tensors.fingerprint import fingerprint
from gm.tensors.kinds import has_memory, is_dense, is_inexact
from gm.tensors.tree import mapped

_MAX_EVENTS = 4_096  # 120 kB. After so many, as in a long decoding, only each module's first call is kept


@dataclass(frozen=True)
class Event:
    module: str
    leaving: bool
    backward: bool = False


@dataclass(frozen=True)
class Trace:
    modules: dict[str, str]  # name: class
    events: list[Event]
    prints: Tensor  # [event, fingerprint]
    noise: Tensor  # [event, 2]: the largest `distance` that the probes caused; infinite where that is unknown
    counts: Tensor | None = None  # [event]: how many tensors each fingerprint is of

    @classmethod
    def take(cls, parts: ModelParts, run: Callable[[Sequence[Context]], object], *, backward: bool = False) -> Trace:
        """`run` makes one pass within the contexts that it is given."""
        tracer = Tracer(backward)
        run([tracer])
        return tracer.trace(parts)

    @classmethod
    def stored_in(cls, golden: Golden) -> Trace | None:
        if "trace/events" not in golden.tensors:
            return None
        names = list(golden.record.modules)
        events = [_event(code, names) for code in golden.tensors["trace/events"].tolist()]
        prints, noise = golden.tensors["trace/prints"], golden.tensors["trace/noise"]
        return cls(golden.record.modules, events, prints, noise, golden.tensors.get("trace/counts"))

    @property
    def is_cut(self) -> bool:
        return len(self.events) >= _MAX_EVENTS

    def tensors(self) -> dict[str, Tensor]:
        index = {name: number for number, name in enumerate(self.modules)}
        word = torch.int16 if 2 * len(index) <= torch.iinfo(torch.int16).max else torch.int32
        codes = torch.tensor([_code(event, index) for event in self.events], dtype=word, device="cpu")
        counts = {} if self.counts is None else {"trace/counts": self.counts}
        return {"trace/events": codes, "trace/prints": self.prints, "trace/noise": self.noise, **counts}

    def with_noise(self, others: Sequence[Trace], *, and_theirs: bool = False) -> Trace:
        """Each event's noise is the most that it moved in the other traces, as far as they made the same calls.

        With `and_theirs`, it is also no less than the noise that was measured for those.
        """
        noise = torch.full_like(self.noise, -1.0)
        for other in others:
            pairs = zip(self.events, other.events, strict=False)
            same = next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(self.events), len(other.events)))
            noise[:same] = torch.maximum(noise[:same], distance(other.prints[:same], self.prints[:same]).float())
            if and_theirs:
                noise[:same] = torch.maximum(noise[:same], other.noise[:same])
        return Trace(self.modules, self.events, self.prints, torch.where(noise < 0, math.inf, noise), self.counts)


class Tracer(Interceptor):
    def __init__(self, backward: bool) -> None:
        self._backward = backward
        self.forward: list[tuple[Event, Tensor]] = []
        self.counts: list[int] = []
        self._called: set[str] = set()
        self._is_kept: list[bool] = []  # for each call that is running
        self.gradients: list[tuple[Event, Tensor]] = []

    def trace(self, parts: ModelParts) -> Trace:
        """After the pass."""
        events = [event for event, _ in (*self.forward, *self.gradients)]
        prints = [*(row for _, row in self.forward), *(fingerprint(gradient) for _, gradient in self.gradients)]
        called = {event.module for event in events}
        modules = {name: type(module).__name__ for name, module in parts.modules().items() if name in called}
        stacked = (
            torch.stack([row.cpu() for row in prints]).float()
            if prints
            else torch.zeros(0, FINGERPRINT_SIZE, device="cpu").float()
        )
        counts = torch.tensor(self.counts + [1] * len(self.gradients), dtype=torch.uint8, device="cpu")
        return Trace(
            modules, events, stacked, torch.full((len(events), 2), math.inf, dtype=torch.float32, device="cpu"), counts
        )

    def settings(self) -> AbstractContextManager[Any]:
        return without_fused_transformer()  # it calls none of the modules that it stands for

    def module(self, crossing: Crossing, value: Any) -> Any:
        if not crossing.leaving:
            self._is_kept.append(len(self.forward) < _MAX_EVENTS or crossing.name not in self._called)
            self._called.add(crossing.name)
        if not (self._is_kept.pop() if crossing.leaving else self._is_kept[-1]):
            return value
        tensors = tensors_at(value, _is_float, leaving=crossing.leaving)
        self.forward.append(
            (Event(crossing.name, crossing.leaving), _print_of([self._values_of(each) for each in tensors]))
        )
        self.counts.append(len(tensors))
        first = next(
            iter(tensors_at(value, lambda t: is_inexact(t) and has_memory(t) and t.requires_grad, leaving=False)), None
        )
        if first is None or not self._backward or not torch.is_grad_enabled():
            return value
        own, event = first.clone(), Event(crossing.name, not crossing.leaving, backward=True)
        self.values.assign(own, self.values.of(first))
        own.register_hook(functools.partial(self._keep_gradient, event))
        return mapped(lambda item: own if item is first else item, value)  # its gradient is then this module's alone

    def _values_of(self, tensor: Tensor) -> Tensor:
        """Of a sparse or a nested tensor, those that it holds."""
        whole = self.values.of(tensor).detach()
        if whole.is_nested:
            return torch.cat([part.flatten() for part in whole.unbind()])
        if whole.layout == torch.strided:
            return whole
        held = (whole if whole.layout == torch.sparse_coo else whole.to_sparse_coo()).coalesce().values()
        return held[held != 0]

    def _keep_gradient(self, event: Event, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.gradients.append((event, self.values.of(gradient)))


def distance(first: Tensor, second: Tensor) -> Tensor:
    """For each pair of fingerprints: about the norm of the tensors' difference, and the difference of their norms."""
    moved = first.double() - second.double()
    return torch.stack([moved.square().mean(1).sqrt(), moved[:, 0].abs()], 1)


def _print_of(tensors: Sequence[Tensor]) -> Tensor:
    total = torch.zeros(FINGERPRINT_SIZE, dtype=torch.float64, device="cpu")
    for salt, tensor in enumerate(tensors):
        row = fingerprint(tensor, salt)
        total = total.to(row.device) + row
    return total


def _is_float(tensor: Tensor) -> bool:
    if tensor.is_nested or tensor.is_quantized:
        return is_inexact(tensor) or tensor.is_quantized
    return is_inexact(tensor) and (has_memory(tensor) or (not is_dense(tensor) and not tensor.is_mkldnn))


def _code(event: Event, index: dict[str, int]) -> int:
    code = 2 * index[event.module] + event.leaving
    return ~code if event.backward else code


def _event(code: int, names: list[str]) -> Event:
    index, leaving = divmod(~code if code < 0 else code, 2)
    return Event(names[index], bool(leaving), code < 0)
