"""Each module's own error: the eager model goes on from the form's taps, so errors do not pile up."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gm.forms.localise.shards import Assembly, assembled
from gm.forms.localise.taps import Taps, floats_at
from gm.run.settings import without_fused_transformer
from gm.run.trace.recorder import Recorder
from gm.schema import Site


@dataclass(frozen=True)
class Tap:
    """One tap against the eager tensor that the taps before it lead to."""

    site: Site
    index: int  # among the tensors there
    owner: str  # the module whose code made it: for an input, the caller
    assembly: Assembly
    excess: Tensor  # the form's value less the eager one


class _AtTaps(Recorder[list[Tap]]):
    def settings(self) -> AbstractContextManager[Any]:
        return without_fused_transformer()

    def pick(self, value: Any, *, leaving: bool) -> list[Tensor]:
        return floats_at(value if leaving else value[0], leaving)

    def replace(self, tensor: Tensor, other: Tensor) -> None:
        """A run goes on to its backward pass, so the graph is kept."""
        other = other.detach().to(tensor, copy=True)
        super().replace(tensor, other + (tensor - tensor.detach()).nan_to_num(0) if tensor.requires_grad else other)


class TapForcing(_AtTaps):
    """`limit` is the error from which a rank's tensor is taken to be something other than the eager one."""

    def __init__(self, ranks: Sequence[Taps], limit: float) -> None:
        super().__init__()
        self._ranks, self._limit = ranks, limit
        self._untapped: str | None = None  # the first of a row of modules that the form has folded into one

    @property
    def taps(self) -> list[Tap]:
        return [tap for own in self.kept.values() for tap in own]

    def keep(self, site: Site, owner: str | None, tensors: list[Tensor]) -> list[Tap] | None:
        held, taps = [rank.get(site, []) for rank in self._ranks], []
        if site.is_exit and tensors and not held[0] and site in self._ranks[0]:
            self._untapped = self._untapped or site.module
        if not tensors or any(len(theirs) != len(tensors) for theirs in held):
            return None
        owner, self._untapped = self._untapped or owner or "", None
        for index, (tensor, *theirs) in enumerate(zip(tensors, *held, strict=True)):
            eager = tensor.detach().cpu()
            if assembly := assembled(eager, theirs, self._limit):
                excess = (assembly.value.double() - eager.double()).nan_to_num_(0).float()
                taps.append(Tap(site, index, owner, assembly, excess))
                self.replace(tensor, assembly.value)
        return taps


class Injection(_AtTaps):
    """The eager model with the errors of some taps added, and no others."""

    def __init__(self, taps: Sequence[Tap]) -> None:
        super().__init__()
        self._excess = {(tap.site, tap.index): tap.excess for tap in taps}

    def keep(self, site: Site, owner: str | None, tensors: list[Tensor]) -> None:
        for index, tensor in enumerate(tensors):
            excess = self._excess.get((site, index))
            if excess is not None and excess.shape == tensor.shape:
                self.replace(tensor, tensor + excess.to(tensor))
