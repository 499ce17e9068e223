"""Each module's own error: the eager model goes on from the form's taps, so errors do not pile up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gm.forms.localise.shards import Assembly, assembled
from gm.forms.localise.taps import Place, Taps, floats_at
from gm.run.settings import without_fused_transformer
from gm.run.stream import Crossing, Interceptor
from gm.tensors.tree import mapped


@dataclass(frozen=True)
class Tap:
    """One tap against the eager tensor that the taps before it lead to."""

    place: Place
    index: int  # among the tensors at that place
    owner: str  # the module whose code made it: for an input, the caller
    assembly: Assembly
    excess: Tensor  # the form's value less the eager one


class _AtPlaces(Interceptor):
    def __init__(self) -> None:
        self._calls = Counter[tuple[str, bool]]()

    def settings(self) -> AbstractContextManager[Any]:
        return without_fused_transformer()

    def module(self, crossing: Crossing, value: Any) -> Any:
        place = Place(crossing.name, crossing.leaving, self._calls[crossing.name, crossing.leaving])
        self._calls[crossing.name, crossing.leaving] += 1
        own = floats_at(value if crossing.leaving else value[0], crossing.leaving)
        changed = {id(own[index]): new for index, new in self.changes(place, crossing, own).items()}
        return mapped(lambda leaf: _in_place_of(leaf, changed[id(leaf)]) if id(leaf) in changed else leaf, value)

    def changes(self, place: Place, crossing: Crossing, own: list[Tensor]) -> dict[int, Tensor]:
        raise NotImplementedError


def _in_place_of(own: Tensor, other: Tensor) -> Tensor:
    """A run goes on to its backward pass, so the graph is kept."""
    other = other.detach().to(own, copy=True)
    return other + (own - own.detach()).nan_to_num(0) if own.requires_grad else other


class TapForcing(_AtPlaces):
    """`limit` is the error from which a rank's tensor is taken to be something other than the eager one."""

    def __init__(self, ranks: Sequence[Taps], limit: float) -> None:
        super().__init__()
        self._ranks, self._limit = ranks, limit
        self._untapped: str | None = None  # the first of a row of modules that the form has folded into one
        self.taps: list[Tap] = []

    def changes(self, place: Place, crossing: Crossing, own: list[Tensor]) -> dict[int, Tensor]:
        held, changes = [rank.get(place, []) for rank in self._ranks], {}
        if place.leaving and own and not held[0] and place in self._ranks[0]:
            self._untapped = self._untapped or place.module
        if not own or any(len(tensors) != len(own) for tensors in held):
            return {}
        owner = self._untapped or (place.module if place.leaving else crossing.caller or "")
        self._untapped = None
        for index, (tensor, *theirs) in enumerate(zip(own, *held, strict=True)):
            eager = tensor.detach().cpu()
            if assembly := assembled(eager, theirs, self._limit):
                excess = (assembly.value.double() - eager.double()).nan_to_num_(0).float()
                self.taps.append(Tap(place, index, owner, assembly, excess))
                changes[index] = assembly.value
        return changes


class Injection(_AtPlaces):
    """The eager model with the errors of some taps added, and no others."""

    def __init__(self, taps: Sequence[Tap]) -> None:
        super().__init__()
        self._excess: Mapping[tuple[Place, int], Tensor] = {(tap.place, tap.index): tap.excess for tap in taps}

    def changes(self, place: Place, crossing: Crossing, own: list[Tensor]) -> dict[int, Tensor]:
        found = ((index, tensor, self._excess.get((place, index))) for index, tensor in enumerate(own))
        return {i: t + excess.to(t) for i, t, excess in found if excess is not None and excess.shape == t.shape}
