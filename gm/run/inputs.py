"""A model's inputs: one value, a tuple of positional arguments or a dict of keywords."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gm.errors import UsageError
from gm.schema import MAX_DEPTH
from gm.tensors.tree import items_of, with_items

Change = Callable[[str, Tensor], Tensor]


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, inputs: object) -> Inputs:
        if isinstance(inputs, Mapping):
            return cls((), dict(inputs))
        return cls(inputs if type(inputs) is tuple else (inputs,), {})

    def map(self, change: Change, device: torch.device | None = None) -> Inputs:
        """A copy with every tensor changed. One that is passed twice, as for self-attention, stays one."""
        walk = _Walk(change, device)
        args = tuple(walk.visit(value, str(index), 0) for index, value in enumerate(self.args))
        return Inputs(args, {name: walk.visit(value, name, 0) for name, value in self.kwargs.items()})

    def tensors(self) -> dict[str, Tensor]:
        """By path. NumPy arrays count as tensors."""
        return self._survey().tensors

    def constants(self) -> dict[str, object]:
        """The numbers and strings among the inputs, by path."""
        return self._survey().constants

    def _survey(self) -> _Walk:
        walk = _Walk(lambda _, tensor: tensor, None, copies=False)
        for name, value in (*enumerate(self.args), *self.kwargs.items()):
            walk.visit(value, str(name), 0)
        return walk


class _Walk:
    def __init__(self, change: Change, device: torch.device | None, *, copies: bool = True) -> None:
        self._change, self._device, self._copies = change, device, copies
        self._done: dict[int, Any] = {}
        self.tensors: dict[str, Tensor] = {}
        self.constants: dict[str, object] = {}

    def visit(self, value: Any, path: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise UsageError(f"The inputs contain themselves, or nest more than {MAX_DEPTH} deep, at {path[:80]}.")
        if value is None or isinstance(value, (str, bool, int, float, complex)):
            self.constants[path] = value
            return value
        if id(value) not in self._done:
            self._done[id(value)] = self._copy(value, path, depth + 1)
        return self._done[id(value)]

    def _copy(self, value: Any, path: str, depth: int) -> Any:
        if isinstance(value, Tensor):
            self.tensors[path] = value
            return self._change(path, value)
        if isinstance(value, np.ndarray) and value.dtype.kind in "bifc" and value.dtype.isnative:
            self.tensors[path] = torch.from_numpy(value.copy())
            return self._change(path, self.tensors[path]).detach().cpu().numpy()
        if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
            data = self.visit(value.data, path, depth)
            return value.to(data.device)._replace(data=data)
        items = items_of(value)
        if items is None or (isinstance(value, Mapping) and not isinstance(value, dict)):  # it may know how to move
            return self._copy_other(value) if self._copies else value
        if isinstance(value, torch.Size):
            return value
        return with_items(value, [(key, self.visit(item, f"{path}.{key}", depth)) for key, item in items])

    def _copy_other(self, value: Any) -> Any:
        """Such as a batch of graphs or a key-value cache: copied if it can be, and moved if it knows how."""
        try:
            twin = copy.deepcopy(value)
        except Exception:
            return value
        moved = twin.to(self._device) if self._device is not None and callable(getattr(twin, "to", None)) else None
        return twin if moved is None else moved
