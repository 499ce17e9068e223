"""Tables by tensor, which keep none alive."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

_Value = TypeVar("_Value")
_ENTRY = 1 << 16  # bytes that an entry counts as, so that many small ones also lead to a sweep
_SLACK = 1 << 25  # bytes that may be added before the first sweep


storage_of: Callable[[Tensor], Any] = getattr(Tensor, "untyped_storage", lambda tensor: tensor.storage().untyped())


class ByStorage(Generic[_Value]):
    """All views of a tensor find one entry. Older torch cannot tell when memory is freed, so entries are swept."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[StorageWeakRef, _Value, int]] = {}
        self._room = _SLACK

    def __bool__(self) -> bool:
        return bool(self._entries)

    def get(self, tensor: Tensor) -> _Value | None:
        entry = self._entries.get(storage_of(tensor)._cdata)
        return entry[1] if entry else None

    def set(self, tensor: Tensor, value: _Value, size: int = 0) -> None:
        """`size` is the number of bytes that `value` holds."""
        self._room -= size + _ENTRY
        if self._room < 0:
            self._entries = {key: entry for key, entry in self._entries.items() if not entry[0].expired()}
            self._room = _SLACK + sum(entry[2] + _ENTRY for entry in self._entries.values()) // 4
        storage = storage_of(tensor)
        self._entries[storage._cdata] = StorageWeakRef(storage), value, size

    def discard(self, tensor: Tensor) -> None:
        self.discard_storage(storage_of(tensor))

    def discard_storage(self, storage: Any) -> None:
        self._entries.pop(storage._cdata, None)


class WhileUnchanged(Generic[_Value]):
    """An entry is of one tensor, and holds until an operator writes into that."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], int, _Value]] = {}

    def get(self, tensor: Tensor) -> _Value | None:
        entry = self._entries.get(id(tensor))
        return entry[2] if entry and entry[0]() is tensor and entry[1] == tensor._version else None

    def set(self, tensor: Tensor, value: _Value) -> None:
        if not tensor.is_inference():  # which has no version
            self._entries[id(tensor)] = weakref.ref(tensor), tensor._version, value
