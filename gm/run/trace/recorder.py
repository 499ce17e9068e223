"""The recorder. It names each place of a pass by a `Site`, which is the same in any other pass of that program."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from torch import Tensor

from gm.run.steps.progress import Follower
from gm.run.stream import Crossing
from gm.schema import Phase, Role, Site
from gm.tensors.tree import mapped, tensors_in

DEPTH = 4  # of the containers that are looked into: a list of detections in a keyword argument needs all four
_MAX_TENSORS = 8  # of one output: a feature pyramid has five

_Kept = TypeVar("_Kept")


def tensors_at(value: Any, is_wanted: Callable[[Tensor], bool], *, leaving: bool) -> list[Tensor]:
    """What stands for a module's output, or for its inputs: only the first, as the others are mostly masks."""
    return list(itertools.islice(filter(is_wanted, tensors_in(value, DEPTH)), _MAX_TENSORS if leaving else 1))


class Recorder(Follower, Generic[_Kept]):
    """Visits what enters and leaves each module. A subclass says what to keep: fingerprints, copies or errors."""

    def __init__(self) -> None:
        self.kept: dict[Site, _Kept] = {}  # in the order of the pass
        self._calls = Counter[tuple[str | None, Role, Phase, str]]()
        self._replaced: dict[int, Tensor] = {}

    def pick(self, value: Any, *, leaving: bool) -> list[Tensor]:
        """The tensors that count among a module's `(args, kwargs)`, or in its output."""
        raise NotImplementedError

    def keep(self, site: Site, owner: str | None, tensors: list[Tensor]) -> _Kept | None:
        """`owner` is the module whose code has made them: for an input, the caller."""
        raise NotImplementedError

    def module(self, crossing: Crossing, value: Any) -> Any:
        site = self.site(crossing.name, "output" if crossing.leaving else "input")
        self.take(site, crossing.owner, self.pick(value, leaving=crossing.leaving))
        replaced, self._replaced = self._replaced, {}
        return mapped(lambda leaf: replaced.get(id(leaf), leaf), value) if replaced else value

    def site(self, module: str | None, role: Role, phase: Phase = "forward", name: str = "") -> Site:
        """The next of its kind."""
        call = self._calls[module, role, phase, name]
        self._calls[module, role, phase, name] += 1
        return Site(phase=phase, module=module, call=call, role=role, name=name)

    def take(self, site: Site, owner: str | None, tensors: list[Tensor]) -> None:
        if (kept := self.keep(site, owner, tensors)) is not None:
            self.kept[site] = kept

    def replace(self, tensor: Tensor, other: Tensor) -> None:
        """At a module's entry or exit: the pass goes on with another tensor."""
        self._replaced[id(tensor)] = other
