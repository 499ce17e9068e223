"""One hash of all that a real pass computes: each operator, where its arguments come from, and its result's bits.

Two passes with one digest compute the same function and round it in the same way. So the deep checks have nothing to
say of the second that they did not say of the first.
"""

from __future__ import annotations

import hashlib
from typing import Any

import torch
from torch import Tensor

from gm.run.kernels.routing import KernelCall
from gm.run.operators import Call, described
from gm.run.stream import Interceptor, Launch, Proceed
from gm.tensors.kinds import checksum_of, has_memory, without_repeats
from gm.tensors.storages import ByStorage, storage_of
from gm.tensors.tree import mapped, tensors_in

_WAITING = 1_024  # sums that are fetched together


class Digest(Interceptor):
    def __init__(self) -> None:
        self._text = bytearray()  # the hash of all before the last fetch, and what has come since
        self._numbers, self._count = ByStorage[int](), 0  # of each piece of memory, in the order of its first use
        self._read: set[tuple[Any, ...]] = set()  # the views of memory from before the pass that have been summed
        self._layouts: dict[tuple[Any, ...], int] = {}
        self._sums: list[Tensor] = []
        self._is_whole = True

    def hexdigest(self) -> str | None:
        """After the pass. None if that had a part which this does not cover."""
        self._fetch()
        return self._text.hex()[:32] if self._is_whole else None

    def operator(self, call: Call, proceed: Proceed) -> Any:
        operator, given = call.operator, call.tensors()
        self._is_whole &= all(map(has_memory, given)) and "c10d" not in operator.label  # another rank has a part
        if not self._is_whole:
            return proceed(call)
        named = [self._named(each) for each in (*call.args, *call.kwargs.values())]
        self._text.extend(f"{operator.code} {call.module} {[*call.kwargs]} {named}".encode())
        result = proceed(call)
        made = [result] if isinstance(result, Tensor) else list(tensors_in(result))
        self._is_whole &= all(map(has_memory, made))
        if self._is_whole and operator.kind != "view":
            for tensor in made:
                self._number_of(tensor, is_made=True)
            if "empty" in operator.name:  # what the memory held before must not count
                storage_of(result).fill_(0)
            for tensor in call.written() or made[:1]:  # the others may be workspace, and count where they are used
                self._sum(tensor)
        return result

    def kernel(self, call: KernelCall, proceed: Launch) -> Any:
        self._is_whole = False
        return proceed(call)

    def escape(self, tensor: Tensor, module: str | None, *, is_copy: bool) -> Tensor:
        self.result(tensor)
        return tensor

    def numbers(self, tensor: Tensor, given: Any) -> None:
        self._text.extend(repr(mapped(self._named, given)).encode())

    def result(self, value: Any) -> None:
        """No operator shows which of its tensors a pass hands on."""
        self._text.extend(repr([self._named(each) for each in tensors_in(value) if has_memory(each)]).encode())

    def _named(self, value: Any) -> Any:
        """A layout is spelled out once, since that takes longer than most operators do."""
        if isinstance(value, (list, tuple)):
            return [self._named(each) for each in value]
        if not isinstance(value, Tensor):
            return value if value is None or isinstance(value, _SPELLED) else type(value).__name__
        layout = value.storage_offset(), value.is_conj(), value.is_neg(), described(value)
        if (known := self._layouts.get(layout)) is None:
            known = self._layouts[layout] = len(self._layouts)
            self._text.extend(repr(layout).encode())
        name = self._number_of(value, is_made=False), known
        if name[0] < 0 and name not in self._read:
            self._read.add(name)
            self._sum(value)
        return name

    def _number_of(self, tensor: Tensor, *, is_made: bool) -> int:
        """Negative for memory that no operator of the pass has made."""
        if (number := self._numbers.get(tensor)) is None:
            self._count += 1
            self._numbers.set(tensor, number := self._count if is_made else -self._count)
        return number

    def _sum(self, tensor: Tensor) -> None:
        self._sums.append(checksum_of(without_repeats(tensor)))
        if len(self._sums) >= _WAITING:
            self._fetch()

    def _fetch(self) -> None:
        groups: dict[torch.device, list[Tensor]] = {}
        for each in self._sums:
            groups.setdefault(each.device, []).append(each)
        self._text.extend(repr([torch.stack(group).tolist() for group in groups.values()]).encode())
        self._text, self._sums = bytearray(hashlib.sha256(self._text).digest()), []


_SPELLED = (bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
