"""Watching the gradients that go into and come out of one call, as the model's own backward pass makes them."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gm.run.dispatch import unobserved
from gm.run.kernels.arguments import Part
from gm.run.kernels.nodes import Edges, edge_of, edge_to, is_accumulator
from gm.tensors.kinds import laid_out_like

_Cut = Callable[[Tensor], Tensor]


@dataclass
class Backward:
    """One backward pass through the call."""

    upstream: dict[Part, Tensor] = field(default_factory=dict)  # of its results, and of the arguments that it writes
    gradients: dict[str, Tensor] = field(default_factory=dict)  # of its arguments, by name
    absent: set[str] = field(default_factory=set)  # arguments that need a gradient, to which the call gives none


class GradientTap:
    """Made after the call. Its hooks hold no node, since Python cannot collect a cycle that runs through the graph."""

    def __init__(
        self,
        edges: Edges,
        arguments: Mapping[str, Tensor],
        results: Mapping[Part, Tensor],
        report: Callable[[Backward], None],
        anchor: Tensor | None = None,
    ) -> None:
        """`report` is called at the end of each backward pass. `anchor` is a leaf of gm's own."""
        self._report, self._is_over = report, False
        self._arrived: dict[Part, Tensor] = {}
        self._flows: dict[Part, list[Tensor]] = defaultdict(list)
        self._is_queued = False
        self._reached, self._withheld = set[str](), set[str]()  # arguments: that a node leads to, that one gave None
        self.leaves = {name: each for name, each in arguments.items() if each.requires_grad and each.is_leaf}
        self.wanted = {name for name, each in arguments.items() if each.requires_grad}
        ports: dict[Hashable, list[tuple[Part, _Cut]]] = defaultdict(list)
        for name, edge in edges.own.items():
            ports[edge].append((Part("gradient", name), _whole))
        exits = []
        for name, base in edges.rewritten().items():
            cut = _cut(base, arguments[name])
            exits.append((Part("argument", name), base, cut))
            if base is not arguments[name]:
                ports[edges.of_bases[name]].append((Part("gradient", name), cut))
        for part, tensor in results.items():
            if same := [Part("argument", name) for name, each in arguments.items() if each is tensor]:
                exits = [(part if own in same else own, base, cut) for own, base, cut in exits]  # returned in place
            elif tensor.grad_fn is not None and not any(tensor is other for _, other, _ in exits):
                exits.append((part, tensor, _whole))
        nodes = edges.nodes_behind(tensor for _, tensor, _ in exits)
        for part, tensor, cut in exits:
            ports[edge_of(tensor)].append((part, cut))
            tensor.register_hook(functools.partial(self._arrive, part, cut))
        for node in nodes:
            for other in (each.variable for each, _ in node.next_functions if is_accumulator(each)):
                if id(other) not in ports and other is not anchor:  # a parameter that the kernel has by other means
                    self.leaves[name := f"parameter {len(self.leaves)}"] = other
                    self.wanted.add(name)
                    ports[id(other)].append((Part("gradient", name), _whole))
            slots = [ports.get(edge_to(*each), []) for each in node.next_functions]
            self._reached |= {part.name for own in slots for part, _ in own if part.role == "gradient"}
            if any(slots):
                node.register_hook(functools.partial(self._flow, slots, isinstance(node, _PYTHON_NODE)))

    def _arrive(self, part: Part, cut: _Cut, gradient: Tensor | None) -> None:
        if gradient is None or self._is_over:
            return
        if not self._is_queued:
            self._is_queued = True
            finish = functools.partial(self._finish, torch.is_grad_enabled())
            torch.autograd.Variable._execution_engine.queue_callback(finish)
        with unobserved():
            self._arrived[part] = laid_out_like(own := cut(gradient.detach()), own.clone())

    def _flow(
        self, slots: Sequence[list[tuple[Part, _Cut]]], gives_all: bool, gradients: Sequence[Tensor | None], _: Any
    ) -> None:
        """torch's own nodes leave out what a backward pass does not ask for. One in Python `gives_all` that it has."""
        for ports, gradient in zip(slots, gradients, strict=False) if not self._is_over else ():
            for part, cut in ports:
                if gradient is not None:
                    with unobserved():
                        self._flows[part].append(cut(gradient.detach()).clone())
                elif gives_all:
                    self._withheld.add(part.name)

    def _finish(self, builds_a_graph: bool) -> None:
        """The backward pass of a gradient enters the call's nodes at other places than its results."""
        arrived, flows, found = self._arrived, self._flows, Backward()
        self._arrived, self._flows, self._is_queued, self._is_over = {}, defaultdict(list), False, builds_a_graph
        with unobserved():
            for part, gradient in arrived.items():  # without what comes from the call's other results
                found.upstream[part] = functools.reduce(torch.sub, flows.get(part, []), gradient)
            for name in self.wanted:
                if own := flows.get(Part("gradient", name)):
                    found.gradients[name] = functools.reduce(torch.add, own)
        found.absent = (self._withheld | (self.wanted - self._reached)) & (self.wanted - found.gradients.keys())
        self._report(found)


_PYTHON_NODE = torch.autograd.function.BackwardCFunction


def _whole(gradient: Tensor) -> Tensor:
    return gradient


def _cut(base: Tensor, view: Tensor) -> _Cut:
    """From the gradient of a base, that of a view of it."""
    if base is view:
        return _whole
    outer, inner = (
        (base.shape, base.stride()),
        (view.shape, view.stride(), view.storage_offset() - base.storage_offset()),
    )
    return lambda gradient: gradient.new_empty_strided(*outer).copy_(gradient).as_strided(*inner)
