"""The flow of a pass: each operator's result, what it was computed from, and the line that computed it."""

from __future__ import annotations

import bisect
import contextlib
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from gm.run.blame import GM, TORCH
from gm.run.kernels.nodes import NUMBERS_NODES, next_autograd_node, running_autograd_node
from gm.run.operators import Call
from gm.run.runner import Runner
from gm.run.stream import Crossing, Interceptor, Proceed
from gm.run.trace.owners import Owners
from gm.tensors.kinds import has_memory, is_inexact, without_repeats
from gm.tensors.moments import Moments, moments_of
from gm.tensors.storages import ByStorage
from gm.tensors.tree import flatten, tensors_in

Line = tuple[str, int]  # a file, and a line in it
_OVERWRITE = ("copy", "index_put", "_index_put_impl", "index_copy", "scatter")  # these may well fill blank memory
HIDDEN = "a kernel that is no operator"


class _Origin(NamedTuple):
    module: str | None
    line: Line | None
    is_backward: bool


@dataclass(slots=True)
class Node:
    """One tensor. Nodes are numbered in the order of the pass."""

    operator: str  # empty for a part or a whole of earlier results, as an operator has read it
    module: str | None
    line: Line | None
    is_backward: bool
    parents: tuple[int, ...]
    varies: bool  # it depends on the inputs
    weights: tuple[str, ...]  # the model's own tensors that it was made of
    count: int  # of elements
    moments: Moments | None  # None if it holds no floating-point numbers

    @property
    def source(self) -> str | None:
        if self.line is None:
            return None
        path, here = Path(self.line[0]), Path.cwd()
        return f"{path.relative_to(here) if path.is_relative_to(here) else path}:{self.line[1]}"


class Flow(Interceptor):
    is_outermost = True

    def __init__(self, runner: Runner) -> None:
        self.nodes: list[Node] = []
        self.results: dict[str, int] = {}  # by path
        self.gradient_nodes: dict[str, int] = {}  # by the name of the parameter or input
        self._runner = runner
        self._made = ByStorage[int]()  # the last node that wrote there
        self._stored = ByStorage[str]()  # memory that does not depend on the inputs, with its name if it has one
        self._blank = ByStorage[_Origin]()  # memory that no operator has written yet
        self._unread: set[int] = set()
        self._escaped: _Origin | None = None  # where a tensor last went to another library
        self._forward: list[tuple[int, Line | None]] = []  # autograd's nodes before each number are of that line
        self._owners = Owners()

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        named = {id(tensor): name for name, tensor in self._runner.parts.state().items()}
        for tensor in filter(has_memory, self._runner.parts.all_tensors(self._runner.reach)):
            self._stored.set(tensor, named.get(id(tensor), ""))
        yield

    def node_of(self, tensor: Tensor) -> int | None:
        return self._made.get(tensor) if has_memory(tensor) else None

    def operator(self, call: Call, proceed: Proceed) -> Any:
        operator = call.operator
        if operator.name == "lift_fresh" and self._escaped is None and has_memory(call.args[0]):
            self._stored.set(call.args[0], "")
        if operator.kind == "view":
            return proceed(call)
        origin = self._origin(call)
        given = [] if operator.kind == "blank" else list(filter(has_memory, call.tensors()))
        targets = given[:1] if operator.name in _OVERWRITE else list(tensors_in(call.kwargs.get("out")))
        read = [tensor for tensor in given if not any(tensor is each for each in targets)]
        parents = [self._read(tensor, origin) for tensor in read]
        parents += [self._made.get(tensor) for tensor in (*targets, *call.written()) if has_memory(tensor)]
        weights = [self._stored.get(tensor) for tensor in read]
        varies = origin.is_backward or any(
            self.nodes[at].varies if at is not None else name is None
            for at, name in zip(parents, weights, strict=False)
        )
        result = proceed(call)
        known = tuple(at for at in parents if at is not None)
        self._unread.difference_update(known)
        has_statistics = "batch_norm" in operator.name and not operator.is_backward  # they may be the stored ones
        for tensor in filter(has_memory, call.results_of(result)[: 1 if has_statistics else None]):
            if "empty" in operator.name:
                self._blank.set(tensor, origin)
            else:
                self._made.set(tensor, self._add(tensor, operator.label, origin, known, varies, weights))
        return result

    def module(self, crossing: Crossing, value: Any) -> Any:
        if not NUMBERS_NODES:
            self._owners.claim(crossing, value)
        return value

    def escape(self, tensor: Tensor, module: str | None, *, is_copy: bool) -> Tensor:
        if is_inexact(tensor) and not is_copy:
            self._escaped = _Origin(module, _lines_of(sys._getframe())[0], running_autograd_node() is not None)
        return tensor

    def result(self, value: Any) -> None:
        self.results = self._nodes_of(flatten(value).leaves)

    def gradients(self, found: Mapping[str, Tensor]) -> None:
        self.gradient_nodes = self._nodes_of(found)

    def _nodes_of(self, leaves: Mapping[str, object]) -> dict[str, int]:
        tensors = ((name, each) for name, each in leaves.items() if isinstance(each, Tensor) and has_memory(each))
        return {name: at for name, each in tensors if (at := self._maker(each)) is not None}

    def _read(self, tensor: Tensor, reader: _Origin) -> int | None:
        """A slice, as of a fused projection, gets a node of its own."""
        at = self._maker(tensor)
        if at is None or not is_inexact(tensor) or self.nodes[at].count == without_repeats(tensor).numel():
            return at
        return self._add(tensor, "", reader, (at,), self.nodes[at].varies, [])

    def _maker(self, tensor: Tensor) -> int | None:
        """What a kernel that is no operator has written may come from any tensor that nothing else has read."""
        if (at := self._made.get(tensor)) is not None or self._stored.get(tensor) is not None:
            return at
        if (origin := self._blank.get(tensor) or self._escaped) is None:
            return None
        parents = tuple(self._unread | set(range(len(self.nodes))[-1:]))
        self._unread.clear()
        self._made.set(tensor, at := self._add(tensor, HIDDEN, origin, parents, True, []))
        return at

    def _add(
        self,
        tensor: Tensor,
        operator: str,
        origin: _Origin,
        parents: tuple[int, ...],
        varies: bool,
        weights: list[str | None],
    ) -> int:
        held, names = without_repeats(tensor), tuple(filter(None, weights))
        moments = moments_of(self.values.of(held), finely=True) if is_inexact(held) and held.numel() else None
        self._unread.add(len(self.nodes))
        self.nodes.append(Node(operator, *origin, parents, varies, names, held.numel(), moments))
        return len(self.nodes) - 1

    def _origin(self, call: Call) -> _Origin:
        """torch's own backward code has no line, so it gets that of its forward pass."""
        own, of_torch = _lines_of(call.frame)
        if self._owners.running:
            module, line = self._owners.running[-1]
            return _Origin(module, own or line, True)
        if (running := running_autograd_node()) is not None:
            at = bisect.bisect_right(self._forward, running, key=lambda each: each[0])
            return _Origin(call.module, own or (self._forward[at][1] if at < len(self._forward) else None), True)
        if (number := next_autograd_node()) is not None:
            self._forward.append((number, own or of_torch))
        return _Origin(call.module, own or of_torch, call.operator.is_backward)


def _lines_of(frame: FrameType | None) -> tuple[Line | None, Line | None]:
    """The innermost line of the model's own code, and that of a module of torch's."""
    of_torch = None
    while frame and frame.f_code is not Runner._pass.__code__:
        file = frame.f_code.co_filename
        if not file.startswith((TORCH, GM, contextlib.__file__)):
            return (file, frame.f_lineno), of_torch
        if of_torch is None and file.startswith(TORCH) and frame.f_code.co_name == "forward":
            of_torch = file, frame.f_lineno
        frame = frame.f_back
    return None, of_torch
