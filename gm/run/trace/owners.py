"""Which module the backward pass is in, on a torch that does not number the nodes of its graph."""

from __future__ import annotations

import functools
from typing import Any

from gm.run.stream import Crossing
from gm.tensors.tree import tensors_in


class Owners:
    def __init__(self) -> None:
        self.running: list[tuple[str | None, tuple[str, int] | None]] = []  # the module, and the start of its `forward`
        self._lines: dict[str | None, tuple[str, int]] = {}

    def claim(self, crossing: Crossing, value: Any) -> None:
        """What has been computed since the last crossing is the work of the module that was running."""
        if code := getattr(crossing.module.forward, "__code__", None):
            self._lines[crossing.name] = code.co_filename, code.co_firstlineno
        owner = crossing.owner
        nodes: list[Any] = [each.grad_fn for each in tensors_in(value)]
        while nodes:
            if (node := nodes.pop()) is not None and not hasattr(node, "variable") and id(self) not in node.metadata:
                node.metadata[id(self)] = owner
                node.register_prehook(functools.partial(self._enter, owner))
                node.register_hook(self._leave)
                nodes += [each for each, _ in node.next_functions]

    def _enter(self, owner: str | None, _: object) -> None:
        self.running.append((owner, self._lines.get(owner)))

    def _leave(self, *_: object) -> None:
        self.running.pop()
