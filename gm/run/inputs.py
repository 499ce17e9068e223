"""A model's inputs: one value, a tuple of positional arguments or a dict of keywords.

Each pass gets copies of the tensors, arrays and images. Other objects are passed as they are, and rewound as state.
"""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gm.errors import UsageError
from gm.run.reach import CONTAINERS, GENERATORS
from gm.schema import MAX_DEPTH
from gm.tensors.images import is_image, pixels_of
from gm.tensors.tree import items_of, with_items

Change = Callable[[str, Tensor], Tensor]
_NAMED = (bytes, enum.Enum, torch.dtype, range, slice)  # their text says all that there is to them


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    copies: list[tuple[Any, Any]] = field(default_factory=list)  # each thing that was copied, and the user's own

    @classmethod
    def of(cls, inputs: object) -> Inputs:
        if isinstance(inputs, Mapping):
            return cls((), dict(inputs))
        return cls(inputs if type(inputs) is tuple else (inputs,), {})

    def map(self, change: Change, device: torch.device | None = None) -> Inputs:
        """A copy with every tensor changed. One that is passed twice, as for self-attention, stays one."""
        walk = _InputWalk(change, device)
        args = tuple(walk.visit(value, str(index), 0) for index, value in enumerate(self.args))
        kwargs = {name: walk.visit(value, name, 0) for name, value in self.kwargs.items()}
        earlier = {id(twin): own for twin, own in self.copies}
        return Inputs(args, kwargs, [(twin, earlier.get(id(own), own)) for twin, own in walk.copies])

    def hand_back(self) -> None:
        """Make in the user's own lists, dicts and dataclasses the changes that a pass made in their copies."""
        owns = {id(twin): own for twin, own in self.copies}
        for twin, own in self.copies:
            new, old = _table_of(twin), _table_of(own)
            if isinstance(new, list):
                old[:] = [owns.get(id(item), item) for item in new]
            elif new is not None:
                for key in old.keys() - new.keys():
                    del old[key]
                for key, item in new.items():
                    if key not in old or old[key] is not owns.get(id(item), item):
                        old[key] = owns.get(id(item), item)

    def tensors(self) -> dict[str, Tensor]:
        """By path. NumPy arrays count as tensors, and a nested tensor as its parts."""
        return self._survey().tensors

    def constants(self) -> dict[str, object]:
        """The numbers and strings among the inputs, by path."""
        return self._survey().constants

    def others(self) -> dict[str, object]:
        """What stands for the other inputs that can be fingerprinted, by path: for an image, its pixels."""
        return {path: describe(value) for path, (describe, value) in self._survey().others.items()}

    def objects(self) -> dict[str, object]:
        """Generators, schedulers, caches and whatever else gm does not take apart, by path."""
        return self._survey().objects

    def unknown(self) -> list[str]:
        """The paths of the inputs that have no fingerprint. A generator's is its seed."""
        return [path for path, value in self.objects().items() if not isinstance(value, (*GENERATORS, torch.device))]

    def containers(self) -> list[Any]:
        """The user's own lists, dicts and tables of attributes, which `hand_back` may change."""
        return self._survey().containers

    def _survey(self) -> _InputWalk:
        walk = _InputWalk(None, None)
        for name, value in (*enumerate(self.args), *self.kwargs.items()):
            walk.visit(value, str(name), 0)
        return walk


class _InputWalk:
    """Without a `change` it only looks."""

    def __init__(self, change: Change | None, device: torch.device | None) -> None:
        self._change, self._device = change, device
        self._done: dict[int, tuple[Any, Any]] = {}
        self.tensors: dict[str, Tensor] = {}
        self.constants: dict[str, object] = {}
        self.others: dict[str, tuple[Callable[[Any], object], Any]] = {}
        self.objects: dict[str, object] = {}
        self.containers: list[Any] = []
        self.copies: list[tuple[Any, Any]] = []

    def visit(self, value: Any, path: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise UsageError(f"The inputs contain themselves, or nest more than {MAX_DEPTH} deep, at {path[:80]}.")
        if value is None or isinstance(value, (str, bool, int, float, complex)):
            self.constants[path] = value
            return value
        if id(value) not in self._done:
            twin = self._copy(value, path, depth + 1)
            self._done[id(value)] = twin, value
            self.copies += [] if twin is value else [(twin, value)]
        return self._done[id(value)][0]

    def _copy(self, value: Any, path: str, depth: int) -> Any:
        if isinstance(value, Tensor):
            return self._nested(value, path) if value.is_nested else self._tensor(value, path)
        if isinstance(value, np.ndarray) and value.dtype.kind in "bifc" and value.dtype.isnative:
            is_viewed = not self._change and value.flags.behaved and min(value.strides, default=0) >= 0  # to see writes
            changed = self._tensor(torch.from_numpy(value if is_viewed else value.copy()), path)
            return changed.detach().cpu().numpy() if self._change else value
        if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
            data = self.visit(value.data, path, depth)
            return value.to(data.device)._replace(data=data)
        if is_image(value) or (isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind != "O"):
            self.others[path] = pixels_of if is_image(value) else _values_of, value
            return value.copy() if self._change else value
        if isinstance(value, _NAMED):
            self.others[path] = repr, value
            return value
        items = items_of(value)
        if items is None or (isinstance(value, Mapping) and not isinstance(value, dict)):
            self.objects[path] = value
            return self._moved(value)
        if isinstance(value, torch.Size):
            self.others[path] = list, value
            return value
        if (table := _table_of(value)) is not None:
            self.containers.append(table)
            beside = () if table is value else table.keys() - dict(items).keys()  # a dataclass's other attributes
            self.objects |= {f"{path}.{name}": table[name] for name in sorted(beside)}
        changed_items = [(key, self.visit(item, f"{path}.{key}", depth)) for key, item in items]
        return with_items(value, changed_items) if self._change else value

    def _tensor(self, tensor: Tensor, path: str) -> Tensor:
        self.tensors[path] = tensor
        return self._change(path, tensor) if self._change else tensor

    def _nested(self, tensor: Any, path: str) -> Tensor:
        """A jagged tensor keeps its offsets, since torch combines only those that share them."""
        if tensor.layout == torch.strided:
            parts = [self._tensor(part, f"{path}.{index}") for index, part in enumerate(tensor.unbind())]
            return torch.nested.as_nested_tensor(parts) if self._change else tensor
        values = self._tensor(tensor.values(), f"{path}.values")
        offsets, lengths = tensor.offsets(), tensor.lengths()
        offsets = self.visit(offsets, f"{path}.offsets", 0)
        lengths = None if lengths is None else self.visit(lengths, f"{path}.lengths", 0)
        if not self._change:
            return tensor
        return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, jagged_dim=tensor._ragged_idx)

    def _moved(self, value: Any) -> Any:
        """An object that knows how to move, such as a batch of graphs, is moved as a copy."""
        if self._device is None:
            return value
        if isinstance(value, torch.Generator) and self._device.type == "cpu" != value.device.type:
            return torch.Generator().manual_seed(value.initial_seed())
        if not callable(getattr(value, "to", None)):
            return value
        try:
            twin = copy.deepcopy(value)
        except Exception:
            return value
        moved = twin.to(self._device)
        return twin if moved is None else moved


def _table_of(value: Any) -> Any:
    """Where a list, dict or dataclass keeps what a pass can change."""
    if isinstance(value, (list, dict)):
        return value
    is_record = not isinstance(value, (tuple, Mapping, *CONTAINERS)) and items_of(value) is not None
    return getattr(value, "__dict__", None) if is_record else None


def _values_of(array: Any) -> object:
    return torch.from_numpy(np.asarray(array).astype(np.int64)) if array.dtype.kind == "u" else array.tolist()
