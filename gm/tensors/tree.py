"""Any nesting of tensors and plain values: walking it, changing its leaves, and naming them by path.

`items_of` and `with_items` alone know what a container is. Every walk over inputs, outputs or arguments uses them.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import enum
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gm.errors import UsageError
from gm.schema import MAX_DEPTH, Node, NodeKind
from gm.tensors.arrays import from_array, is_array
from gm.tensors.images import is_image, pixels_of
from gm.tensors.kinds import dense, dtype_name, is_opaque

Leaf = Tensor | str  # a value that is not a tensor is held as its JSON text
ROOT = "output"
_PLAIN = (Tensor, int, float, str, type(None), torch.dtype)  # most arguments of operators, told from containers fast
_LONG_LIST = 32  # floats: a box, a pose or a row of metrics has fewer, and each of those keeps a limit of its own
MAX_LEAVES = 100_000  # the gradients of the largest public models are a few thousand tensors


@dataclass(frozen=True)
class Tree:
    layout: Node
    leaves: dict[str, Leaf]


def length_of(container: Any) -> int:
    """As its built-in base class has it. A subclass may refuse to be measured or walked."""
    return _base_of(container).__len__(container)


def elements_of(container: Any) -> Iterator[Any]:
    return _base_of(container).__iter__(container)


def _base_of(container: Any) -> Any:
    return next(kind for kind in (tuple, list, dict, collections.deque) if isinstance(container, kind))


def items_of(value: Any) -> list[tuple[Any, Any]] | None:
    """What a list, tuple, mapping or dataclass holds, by index, key or field. None for anything else."""
    if isinstance(value, (list, tuple)):
        return list(enumerate(value if type(value) in (list, tuple) else elements_of(value)))
    if isinstance(value, _PLAIN):
        return None
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None


def with_items(container: Any, items: Sequence[tuple[Any, Any]]) -> Any:
    """A container of the same type that holds other values."""
    if isinstance(container, (list, tuple)):
        values = [item for _, item in items]
        if type(container) in (list, tuple):
            return type(container)(values)
        twin: Any = type(container)(*values) if hasattr(container, "_fields") else type(container)(values)
        getattr(twin, "__dict__", {}).update(getattr(container, "__dict__", {}))
        return twin
    if isinstance(container, Mapping) and not hasattr(container, "__setitem__"):
        return dict(items)
    twin = copy.copy(container)
    if isinstance(container, Mapping) and not isinstance(container, dict):  # its copy shares what holds its items
        own = getattr(twin, "__dict__", {})
        own |= {name: copy.copy(each) for name, each in own.items() if isinstance(each, (dict, list))}
    for key, item in items:
        if isinstance(container, Mapping):
            twin[key] = item
        else:
            object.__setattr__(twin, key, item)
    return twin


def mapped(change: Callable[[Any], Any], value: Any, depth: int = MAX_DEPTH) -> Any:
    """The value with each leaf changed. A container in which nothing changes is not copied."""
    items = items_of(value) if depth else None
    if items is None:
        return change(value)
    changed = [(key, mapped(change, item, depth - 1)) for key, item in items]
    is_same = all(new is old for (_, new), (_, old) in zip(changed, items, strict=True))
    return value if is_same else with_items(value, changed)


def tensors_in(value: Any, depth: int = MAX_DEPTH) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []
    if depth:
        for item in _contents_of(value):
            if isinstance(item, Tensor):
                found.append(item)
            elif not isinstance(item, _PLAIN):
                found += tensors_in(item, depth - 1)
    return found


def _contents_of(value: Any) -> Iterable[Any]:
    """This runs for each call of an operator or a module, whose arguments are in built-in containers."""
    kind = type(value)
    if kind is tuple or kind is list:
        return value
    return value.values() if kind is dict else [item for _, item in items_of(value) or ()]


def flatten(value: object) -> Tree:
    """The leaves are views of the value's own tensors, on their own devices."""
    walk = _Walk()
    return Tree(walk.visit(value, ROOT, ()), walk.leaves)


def leaves_as_given(value: object) -> dict[str, object]:
    """By the paths of `flatten`."""
    walk = _Walk()
    walk.visit(value, ROOT, ())
    return walk.given


def rebuild(node: Node, leaf_at: Callable[[str], Any]) -> Any:
    """A dataclass or a Hugging Face output comes back as a dict, and an image as an array."""
    if node.kind in ("list", "tuple", "dict"):
        children = [rebuild(child, leaf_at) for child in node.children]
        if node.kind == "dict":
            return dict(zip(node.keys, children, strict=True))
        return children if node.kind == "list" else tuple(children)
    leaf = leaf_at(node.path)
    if isinstance(leaf, str):
        return json.loads(leaf)
    if not isinstance(leaf, Tensor) or node.kind == "tensor":
        return leaf
    return leaf.numpy() if node.kind in ("array", "image") else leaf.tolist()


def itemised(tree: Tree, paths: Collection[str]) -> Tree:
    """The tree with each item of these long lists of floats as a leaf of its own."""
    leaves = dict(tree.leaves)
    return Tree(_itemised(tree.layout, paths, leaves), leaves) if paths else tree


def _itemised(node: Node, paths: Collection[str], leaves: dict[str, Leaf]) -> Node:
    """No closure, since one that calls itself would keep the leaves in memory until Python collects cycles."""
    if node.kind != "numbers" or node.path not in paths:
        return Node(node.kind, node.path, node.keys, tuple(_itemised(child, paths, leaves) for child in node.children))
    items = {item_path(node.path, at): value for at, value in enumerate(leaves.pop(node.path))}
    leaves.update(items)
    return Node("list", node.path, (), tuple(Node("number", path) for path in items))


def item_path(parent: str, key: str | int) -> str:
    return str(key) if parent == ROOT else f"{parent}.{key}"


def descend(node: Node) -> Iterator[Node]:
    yield node
    for child in node.children:
        yield from descend(child)


def fields_under(node: Node) -> dict[str, str]:
    """The paths of a node's leaves, by their names within it."""
    prefix = "" if node.path == ROOT else f"{node.path}."
    leaves = (leaf.path for leaf in descend(node) if not leaf.children)
    return {"" if path == node.path else path.removeprefix(prefix): path for path in leaves}


class _Walk:
    def __init__(self) -> None:
        self.leaves: dict[str, Leaf] = {}
        self.given: dict[str, object] = {}
        self._paths = {ROOT}

    def visit(self, value: object, path: str, parents: tuple[int, ...]) -> Node:
        if _is_long_list_of_floats(value):
            self.leaves[path] = torch.from_numpy(np.array(value, np.float64))
            return Node("numbers", path)
        if len(self._paths) + _length(value) > MAX_LEAVES + 1:  # the root is no part
            raise UsageError(f"The output has more than {MAX_LEAVES:,} parts. Return long lists as one tensor.")
        container = _as_container(value)
        if container is None:
            kind, self.leaves[path] = _as_leaf(value, path)
            self.given[path] = value
            return Node(kind, path)
        if id(value) in parents:
            raise UsageError(f"The output contains itself at {path}. Return only the values to be checked.")
        if len(parents) >= MAX_DEPTH:
            raise UsageError(f"The output nests more than {MAX_DEPTH} deep at {path}. Return a flatter one.")
        kind, items = container
        children = tuple(self.visit(item, self._child(path, key), (*parents, id(value))) for key, item in items)
        if not children:
            self.leaves[path] = "{}" if kind == "dict" else "[]"
        return Node(kind, path, tuple(key for key, _ in items) if kind == "dict" else (), children)

    def _child(self, parent: str, key: str | int) -> str:
        path = item_path(parent, key)
        while path in self._paths:  # as for the keys 1 and "1", or a key that is itself "output"
            path += "'"
        self._paths.add(path)
        return path


def _is_long_list_of_floats(value: object) -> bool:
    is_long = isinstance(value, (list, tuple)) and len(value) >= _LONG_LIST and not _field_names(value)
    return is_long and all(isinstance(item, float) for item in value)  # type: ignore[attr-defined]


def _length(value: object) -> int:
    """Known before a list of millions is taken apart."""
    if isinstance(value, np.ndarray):
        return value.size if value.dtype.kind in "OUS" else 0
    return len(value) if isinstance(value, (list, tuple, dict)) else 0


def _as_container(value: object) -> tuple[NodeKind, list[tuple[str | int, object]]] | None:
    if isinstance(value, Tensor):
        return ("list", list(enumerate(value.unbind()))) if value.is_nested else None
    if isinstance(value, np.ndarray) and value.dtype.kind in "OUS" and value.ndim:
        return "list", list(enumerate(value.tolist()))
    items = items_of(value)
    if items is None:
        return None
    names = _field_names(value)
    kept = [(names[key] if names else key, item) for key, item in items if not _is_cache(item)]
    if isinstance(value, (list, tuple)) and not names:
        return "list" if isinstance(value, list) else "tuple", kept
    return "dict", [(key if type(key) is int else _text(key), item) for key, item in kept]


def _field_names(value: object) -> Sequence[str]:
    """Those of a named tuple, or of a result such as `torch.topk`'s."""
    if not isinstance(value, tuple):
        return ()
    names = getattr(value, "__match_args__" if type(value).__module__ == "torch.return_types" else "_fields", ())
    return names if len(names) == len(value) else ()


def _text(key: object) -> str:
    return str(key).encode("utf-8", "backslashreplace").decode()


def _is_cache(value: object) -> bool:
    """A Hugging Face key-value cache is working memory, with a layout that changes between releases."""
    return any(kind.__name__ == "Cache" and kind.__module__.startswith("transformers.") for kind in type(value).__mro__)


def _as_leaf(value: object, path: str) -> tuple[NodeKind, Leaf]:
    if isinstance(value, Tensor):
        if value.is_meta:
            raise UsageError(f"{path} is a meta tensor, which has no values. Build the model on the CPU.")
        if is_opaque(value.dtype):
            raise UsageError(
                f"{path} has the dtype {dtype_name(value)}, which torch cannot convert to numbers. Return it "
                "unpacked into float32, or as `.view(torch.uint8)` to have its bits checked exactly."
            )
        return "tensor", dense(value)
    if is_image(value):
        pixels = pixels_of(value)
        return "image" if pixels.dtype == torch.uint8 else "array", pixels
    if isinstance(value, enum.Enum):
        value = f"{type(value).__name__}.{value.name}"
    if is_array(value):
        return "array", from_array(value, path)
    if value is None or isinstance(value, str) or (isinstance(value, int) and not -(2**63) <= value < 2**63):
        return "constant", json.dumps(value)
    if isinstance(value, (bool, int, float, complex)):
        return "number", torch.from_numpy(np.array(value))
    raise UsageError(
        f"{path} is a {type(value).__module__}.{type(value).__qualname__}, which gm cannot store. Return tensors, "
        "arrays, PIL images, numbers, strings or None, nested in lists, tuples, dicts or dataclasses."
    )
