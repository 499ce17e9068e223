"""The tensors of a kernel's call, also those that a module or a cache among its arguments holds."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from gm.tensors.tree import items_of, with_items

_DEPTH = 16  # each level of modules takes two
_TABLES = ("_parameters", "_buffers", "_modules")  # of a module, which are no part of a name


class Part(NamedTuple):
    """One tensor of a call: a result by its path, or an argument or its gradient by that argument's name."""

    role: Literal["result", "argument", "gradient", "upstream"]
    name: str

    def __str__(self) -> str:
        if self.role in ("result", "upstream"):
            return ("the upstream gradient of " * (self.role == "upstream")) + f"its result {self.name}".rstrip()
        return f"{'its argument' if self.role == 'argument' else 'the gradient of'} `{self.name}`"


def results_in(value: Any, path: str = "") -> dict[Part, Any]:
    """The leaves of what a call returns."""
    items = items_of(value)
    if items is None:
        return {Part("result", path): value}
    return {part: leaf for key, item in items for part, leaf in results_in(item, f"{path}.{key}".lstrip(".")).items()}


def named_tensors(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """Each once, by a name such as `module.weight`."""
    found: dict[str, Tensor] = {}
    seen: set[int] = set()

    def visit(value: Any, name: str, depth: int) -> None:
        if id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, Tensor):
            found[name] = value
        for key, item in (_held_by(value) or ()) if depth else ():
            visit(item, name if key in _TABLES else f"{name}.{key}", depth - 1)

    for name, value in arguments.items():
        visit(value, name, _DEPTH)
    return found


def with_tensors(value: Any, old: Mapping[str, Tensor], new: Mapping[str, Tensor]) -> Any:
    """A copy in which each tensor has given way to the one of its name."""
    by_identity = {id(tensor): new[name] for name, tensor in old.items()}
    return copied(value, lambda tensor: by_identity.get(id(tensor), tensor))


def copied(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """With other tensors. Each container and object on the way is a copy, so no change of it reaches the original."""
    copies: dict[int, Any] = {}

    def visit(value: Any, depth: int) -> Any:
        if id(value) in copies or isinstance(value, Tensor):
            return copies[id(value)] if id(value) in copies else change(value)
        held = _held_by(value) if depth else None
        if held is None:
            return value
        copies[id(value)] = value
        if items_of(value) is not None:
            copies[id(value)] = with_items(value, [(key, visit(item, depth - 1)) for key, item in held])
        else:
            with contextlib.suppress(TypeError):  # a class that is written in C
                copies[id(value)] = object.__new__(type(value))
                vars(copies[id(value)]).update({key: visit(item, depth - 1) for key, item in held})
        return copies[id(value)]

    return visit(value, _DEPTH + 2)


def _held_by(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, (Tensor, ModuleType, enum.Enum)) or (callable(value) and not isinstance(value, nn.Module)):
        return None
    items = items_of(value)
    return list(vars(value).items()) if items is None and hasattr(value, "__dict__") else items
