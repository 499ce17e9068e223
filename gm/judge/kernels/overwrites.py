"""Memory that a kernel has overwritten and its formula has not. That is harmless until other code reads it."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from gm.judge.faults import KernelFault
from gm.tensors.kinds import bits_of, has_memory, without_repeats
from gm.tensors.storages import ByStorage, storage_of


class Overwrites:
    def __init__(self) -> None:
        self._marks = ByStorage[tuple[Tensor, int, KernelFault]]()  # by element, with the size of one

    def __bool__(self) -> bool:
        return bool(self._marks)

    def mark(self, tensor: Tensor, before: Tensor, fault: KernelFault) -> None:
        """`fault` is what it will be if the elements that have changed are read."""
        size = storage_of(tensor).nbytes() // tensor.element_size()
        if self._of(tensor) is None:
            marks = torch.zeros(size, dtype=torch.bool, device=tensor.device)
            self._marks.set(tensor, (marks, tensor.element_size(), fault), size)
        own, changed = self._of(tensor), bits_of(without_repeats(tensor)) != bits_of(without_repeats(before))
        assert own is not None
        own |= changed.any(-1) if tensor.is_complex() else changed

    def clear(self, tensors: Iterable[Tensor]) -> None:
        for own in (own for tensor in tensors if (own := self._of(tensor)) is not None):
            own.zero_()

    def read_in(self, tensors: Iterable[Tensor]) -> KernelFault | None:
        for tensor in tensors if self._marks else ():
            if (own := self._of(tensor)) is not None and own.any() and (found := self._marks.get(tensor)):
                return found[2]
        return None

    def _of(self, tensor: Tensor) -> Tensor | None:
        found = self._marks.get(tensor) if has_memory(tensor) else None
        if found is None or (len(found[0]) * found[1], found[1]) != (
            storage_of(tensor).nbytes(),
            tensor.element_size(),
        ):
            return None
        return without_repeats(found[0].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()))


def shares_memory(tensor: Tensor, others: Iterable[Tensor]) -> bool:
    own = storage_of(tensor)._cdata if has_memory(tensor) else None
    return any(has_memory(other) and storage_of(other)._cdata == own for other in others)
