"""The trace: a fingerprint of what enters and leaves each module, in the order of the calls.

In a backward pass a module's output gradient enters it, and its input gradient leaves it.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from gm.run.dispatch import unobserved
from gm.run.model_parts import ModelParts
from gm.run.runner import Context
from gm.run.settings import without_fused_transformer
from gm.run.stream import Crossing
from gm.run.trace.recorder import Recorder, tensors_at
from gm.schema import FINGERPRINT_SIZE, Golden, Site
from gm.tensors.batches import Batches
from gm.tensors.fingerprint import fingerprint_each, plain_values
from gm.tensors.kinds import dense, has_memory, is_dense, is_inexact

_MAX_EVENTS = 4_096  # 120 kB. After so many, as in a long decoding, only each module's first call is kept


@dataclass(frozen=True)
class Trace:
    modules: dict[str, str]  # name: class
    events: list[Site]  # with no number for the call, so that all calls of a module are alike
    prints: Tensor  # [event, fingerprint]
    noise: Tensor  # [event, 2]: the largest `distance` that the probes caused; infinite where that is unknown
    counts: Tensor | None = None  # [event]: how many tensors each fingerprint is of

    @classmethod
    def take(cls, parts: ModelParts, run: Callable[[Sequence[Context]], object], *, backward: bool = False) -> Trace:
        """`run` makes one pass within the contexts that it is given."""
        tracer = Tracer(parts, backward)
        run([tracer])
        return tracer.trace(parts)

    @classmethod
    def stored_in(cls, golden: Golden) -> Trace | None:
        if "trace/events" not in golden.tensors:
            return None
        names = list(golden.record.modules)
        events = [_site(code, names) for code in golden.tensors["trace/events"].tolist()]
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


class Tracer(Recorder[list[int]]):
    """Keeps the numbers of each site's fingerprints. That of the site is their sum."""

    def __init__(self, parts: ModelParts, backward: bool = False) -> None:
        super().__init__()
        self._backward, self._prints = backward, Batches(fingerprint_each)
        # torch's fused path calls none of the modules that it stands for.
        self.changes_the_pass = any(isinstance(each, nn.TransformerEncoderLayer) for each in parts.modules().values())
        self._called: set[str] = set()
        self._is_kept: list[bool] = []  # for each call that is running

    def trace(self, parts: ModelParts) -> Trace:
        """After the pass."""
        sites = sorted(self.kept, key=lambda site: site.is_backward)
        modules = {name: type(module).__name__ for name, module in parts.modules().items() if name in self._called}
        counts = torch.tensor([len(self.kept[site]) for site in sites], dtype=torch.int64, device="cpu")
        prints = torch.zeros(len(sites), FINGERPRINT_SIZE, dtype=torch.float64, device="cpu")
        if self._prints:
            rows = self._prints.fetch()[[number for site in sites for number in self.kept[site]]]
            prints.index_add_(0, torch.repeat_interleave(counts), rows)
        noise = torch.full((len(sites), 2), math.inf, dtype=torch.float32, device="cpu")
        return Trace(modules, [replace(site, call=0) for site in sites], prints.float(), noise, counts.byte())

    def settings(self) -> AbstractContextManager[Any]:
        return without_fused_transformer() if self.changes_the_pass else contextlib.nullcontext()

    def pick(self, value: Any, *, leaving: bool) -> list[Tensor]:
        return tensors_at(value, _is_float, leaving=leaving)

    def keep(self, site: Site, owner: str | None, tensors: list[Tensor]) -> list[int]:
        return [self._prints.add([plain_values(self._values_of(each))], salt) for salt, each in enumerate(tensors)]

    def module(self, crossing: Crossing, value: Any) -> Any:
        if self.progress.step:
            return value
        if not crossing.leaving:
            self._is_kept.append(len(self.kept) < _MAX_EVENTS or crossing.name not in self._called)
            self._called.add(crossing.name)
        if not (self._is_kept.pop() if crossing.leaving else self._is_kept[-1]):
            return value
        for first in tensors_at(value, _has_gradient, leaving=False) if self._backward else ():
            own = first.clone()  # its gradient is then this module's alone
            self.values.assign(own, self.values.of(first))
            own.register_hook(functools.partial(self._take_gradient, crossing))
            self.replace(first, own)
        return super().module(crossing, value)

    def _take_gradient(self, crossing: Crossing, gradient: Tensor | None) -> None:
        if gradient is not None:
            with unobserved():
                site = self.site(crossing.name, "input" if crossing.leaving else "output", "backward")
                self.take(site, None, [dense(self.values.of(gradient))])

    def _values_of(self, tensor: Tensor) -> Tensor:
        """Of a sparse or a nested tensor, those that it holds."""
        whole = self.values.of(tensor)
        if has_memory(whole):
            return whole
        whole = whole.detach()
        if whole.is_nested:
            return torch.cat([part.flatten() for part in whole.unbind()])
        if whole.layout == torch.strided:
            return whole
        held = (whole if whole.layout == torch.sparse_coo else whole.to_sparse_coo()).coalesce().values()
        return held[held != 0]


def module_of(event: Site) -> str:
    assert event.module is not None
    return event.module


def distance(first: Tensor, second: Tensor) -> Tensor:
    """For each pair of fingerprints: about the norm of the tensors' difference, and the difference of their norms."""
    moved = first.double() - second.double()
    return torch.stack([moved.square().mean(1).sqrt(), moved[:, 0].abs()], 1)


def _is_float(tensor: Tensor) -> bool:
    if not is_inexact(tensor):
        return tensor.is_quantized
    return has_memory(tensor) or tensor.is_nested or (not is_dense(tensor) and not tensor.is_mkldnn)


def _has_gradient(tensor: Tensor) -> bool:
    return is_inexact(tensor) and has_memory(tensor) and tensor.requires_grad and torch.is_grad_enabled()


def _code(site: Site, index: dict[str, int]) -> int:
    code = 2 * index[module_of(site)] + site.is_exit
    return ~code if site.is_backward else code


def _site(code: int, names: list[str]) -> Site:
    index, is_exit = divmod(~code if code < 0 else code, 2)
    return Site(phase="backward" if code < 0 else "forward", module=names[index], role="output" if is_exit else "input")
