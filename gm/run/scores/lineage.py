"""Which products of a pass each floating-point tensor depends on smoothly, that is, by no decision."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from gm.run.operators import Call
from gm.tensors.kinds import has_memory
from gm.tensors.storages import ByStorage, storage_of

_DISTANCES = ("_cdist_forward", "_euclidean_dist", "_pdist_forward", "_trilinear")
_SUMS = ("sum", "mean", "norm", "linalg_vector_norm")  # by row, as in a distance that is written out


class _Node(NamedTuple):
    parents: tuple[int, ...]
    is_product: bool = False
    owed: tuple[int, int] | None = None  # the memory and node of what has been subtracted to make it


class Lineage:
    """Tensors that depend on the same products share a node. Those that depend on none have none."""

    def __init__(self) -> None:
        self._nodes: list[_Node] = []
        self._of = ByStorage[int]()

    def node_for(self, tensors: Iterable[Tensor]) -> int | None:
        """Of what is computed from them all."""
        return self._added(_Node(self._parents(filter(has_memory, tensors))))

    def note(self, call: Call, given: list[Tensor], made: list[Tensor]) -> None:
        """`made` are the results that are smooth in what was `given`."""
        name, parents = call.operator.name, self._parents(given)
        is_product = bool(call.operator.factors) or name in _DISTANCES or (name in _SUMS and made[0].numel() > 1)
        if not (parents or is_product):
            return
        if name in ("add", "sub") and len(given) == 2 and call.argument("alpha") == 1:
            node = self._sum(*given) if name == "add" else self._difference(*given)
        else:
            node = _Node(parents, is_product)
        number = self._added(node)
        for tensor in made:
            if number is None:
                self.cut(tensor)
            else:
                self._of.set(tensor, number)

    def cut(self, tensor: Tensor) -> None:
        self._of.discard(tensor)

    def beyond(self, shown: Iterable[int | None]) -> set[int]:
        """The nodes that depend on a product which none of these does."""
        seen, found = set(shown), set[int]()
        for at in reversed(range(len(self._nodes))):
            if at in seen:
                seen.update(self._nodes[at].parents)
        for at, node in enumerate(self._nodes):
            if at not in seen and (node.is_product or not found.isdisjoint(node.parents)):
                found.add(at)
        return found

    def _parents(self, tensors: Iterable[Tensor]) -> tuple[int, ...]:
        return tuple({at for at in map(self._of.get, tensors) if at is not None})

    def _added(self, node: _Node) -> int | None:
        """Its number, which is that of its parent if it says no more."""
        if node.is_product or node.owed or len(node.parents) > 1 or any(self._nodes[at].owed for at in node.parents):
            self._nodes.append(node)
            return len(self._nodes) - 1
        return next(iter(node.parents), None)

    def _difference(self, first: Tensor, second: Tensor) -> _Node:
        """A straight-through estimator is `soft + (hard - soft)` or `hard + (soft - soft)`: `soft` cancels in it."""
        own, owed = self._of.get(first), self._of.get(second)
        if _is_the_same(first, second):
            return _Node(())
        parents = tuple(at for at in (own, owed) if at is not None)
        return _Node(parents, owed=None if owed is None else (_memory(second), owed))

    def _sum(self, first: Tensor, second: Tensor) -> _Node:
        own = self._of.get(first), self._of.get(second)
        for at, other, its in ((own[0], second, own[1]), (own[1], first, own[0])):
            if at is not None and self._nodes[at].owed == (_memory(other), its):
                return _Node(self._nodes[at].parents[:-1])
        return _Node(self._parents([first, second]))


def _memory(tensor: Tensor) -> int:
    return storage_of(tensor)._cdata


def place_of(tensor: Tensor) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """In its memory."""
    return int(tensor.storage_offset()), tensor.shape, tensor.stride()


def _is_the_same(first: Tensor, second: Tensor) -> bool:
    return _memory(first) == _memory(second) and place_of(first) == place_of(second)
