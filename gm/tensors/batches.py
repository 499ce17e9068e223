"""Measuring many small tensors in one go. Up to some 30,000 elements an operator's call costs more than its work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

SMALL = 32 * 1_021  # elements
_HELD = 1 << 19  # elements that may wait: 4 MB in float64
_ON_A_GPU = 32  # times as many of both


def rows_of(tensors: Sequence[Tensor], measure: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """A row for each dense tensor, at once. `measure` gets like ones stacked along a first axis."""
    alike, rows = defaultdict[Hashable, list[int]](list), dict[int, Tensor]()
    for at, tensor in enumerate(tensors):
        alike[tensor.shape, tensor.dtype, tensor.device].append(at)
    for places in alike.values():
        size, is_cpu = tensors[places[0]].numel(), tensors[places[0]].is_cpu
        count = 1 if is_cpu and size > SMALL else max(1, _HELD * (1 if is_cpu else _ON_A_GPU) // max(1, size))
        for own in (places[start : start + count] for start in range(0, len(places), count)):
            stacked = torch.stack([tensors[at] for at in own]) if len(own) > 1 else tensors[own[0]][None]
            rows.update(zip(own, measure(stacked).unbind(), strict=True))
    return [rows[at] for at in range(len(tensors))]


class Batches:
    """A row of numbers for each group of tensors that is added. A GPU is not waited for until they are fetched."""

    def __init__(self, measure: Callable[..., Tensor]) -> None:
        """`measure` gets the members of like groups stacked along a first axis, and their options."""
        self._measure = measure
        self._found: list[tuple[Sequence[int], Tensor]] = []
        self._waiting: dict[tuple[Any, ...], list[tuple[int, Sequence[Tensor]]]] = {}
        self._count = self._held = 0

    def add(self, tensors: Sequence[Tensor], *options: Hashable) -> int:
        """Returns the number of its row. Only the first tensor may change afterwards. The others have its shape."""
        number, self._count, first = self._count, self._count + 1, tensors[0]
        factor = 1 if first.is_cpu else _ON_A_GPU
        if first.numel() > factor * SMALL:
            self._found.append(([number], self._measure(*(each[None] for each in tensors), *options)))
            return number
        kind = options, first.shape, first.device, *(each.dtype for each in tensors)
        self._waiting.setdefault(kind, []).append((number, (first.clone(), *tensors[1:])))
        self._held += first.numel()
        if self._held > factor * _HELD:
            self._flush()
        return number

    def fetch(self) -> Tensor:
        """All the rows, on the CPU. There must be one."""
        self._flush()
        rows = torch.cat([each.to(self._found[0][1].device) for _, each in self._found]).cpu()
        numbers = torch.tensor([number for own, _ in self._found for number in own], device="cpu")
        return rows[numbers.argsort()]

    def __len__(self) -> int:
        return self._count

    def _flush(self) -> None:
        for (options, *_), waiting in self._waiting.items():
            numbers, groups = zip(*waiting, strict=True)
            self._found.append((numbers, self._measure(*map(torch.stack, zip(*groups, strict=True)), *options)))
        self._waiting, self._held = {}, 0
