"""The part of autograd's graph that one call has made."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

NUMBERS_NODES = hasattr(torch._C, "_current_autograd_node") and hasattr(torch._C._autograd, "_get_sequence_nr")


def next_autograd_node() -> int | None:
    """The number that autograd will give to the next node of its graph, if it builds one and tells."""
    return torch._C._autograd._get_sequence_nr() if NUMBERS_NODES and torch.is_grad_enabled() else None


def running_autograd_node() -> int | None:
    node = torch._C._current_autograd_node() if NUMBERS_NODES else None
    return None if node is None else node._sequence_nr()


def edge_of(tensor: Tensor) -> Hashable:
    """Where a tensor's gradient goes."""
    return id(tensor) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def edge_to(node: Any, number: int) -> Hashable:
    """The same for one of a node's `next_functions`."""
    return id(node.variable) if is_accumulator(node) else (node, number)


def is_accumulator(node: Any) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def base_of(tensor: Tensor) -> Tensor:
    """The tensor whose history changes when this one is written in place."""
    return tensor if tensor._base is None else tensor._base


class Edges:
    """Made before the call, of its arguments."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors if torch.is_grad_enabled() else {}
        self.own = {name: edge_of(tensor) for name, tensor in self._tensors.items()}
        self.of_bases = {name: edge_of(base_of(tensor)) for name, tensor in self._tensors.items()}
        self._first = next_autograd_node()

    def rewritten(self) -> dict[str, Tensor]:
        """The base of each argument that autograd knows to have been written since."""
        bases = {name: base_of(tensor) for name, tensor in self._tensors.items()}
        return {name: base for name, base in bases.items() if edge_of(base) != self.of_bases[name]}

    def nodes_behind(self, results: Iterable[Tensor]) -> list[Any]:
        if not torch.is_grad_enabled():
            return []
        older = {edge[0] for edge in (*self.own.values(), *self.of_bases.values()) if isinstance(edge, tuple)}
        found: dict[Any, None] = {}
        waiting = [tensor.grad_fn for tensor in results]
        while waiting:
            node: Any = waiting.pop()
            if node is None or node in found or node in older or is_accumulator(node):
                continue
            if self._first is None or node._sequence_nr() >= self._first:
                found[node] = None
                waiting += [each for each, _ in node.next_functions]
        return list(found)
