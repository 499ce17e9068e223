"""Fingerprints of what each step does: its modules' outputs, its gradients, and the change of each weight.

A weight's change is kept and not its value, since one step's weight decay is about the last bit of that value.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from gm.compare.outputs import Outputs
from gm.schema import Column, ColumnKind, Site

_OVERFLOWN = 1e20  # what NaN or infinity gives a projection, also once a GradScaler's factor is taken out


@dataclass(frozen=True)
class Prints:
    columns: tuple[Column, ...]  # in the order in which a step computes them
    values: Tensor  # [step, column, projection]; zero where a step has no such thing
    sizes: Mapping[str, float]  # about the norm of each tensor that the model holds
    losses: Sequence[tuple[int, int, float]] = ()  # each number that was differentiated, after its step and round

    def of_kind(self, *kinds: ColumnKind) -> Tensor:
        return torch.tensor([column.kind in kinds for column in self.columns], dtype=torch.bool, device="cpu")

    @property
    def first_losses(self) -> int:
        return sum(step == 0 for step, *_ in self.losses)

    def loss_of(self, step: int) -> Tensor:
        return self.values.new_tensor(sum(loss for own, _, loss in self.losses if own == step))

    @property
    def digest(self) -> str:
        """The same only if all gradients and weights are."""
        return hashlib.sha256(self.values[:, self.of_kind("gradient", "update")].numpy().tobytes()).hexdigest()[:32]

    def first_not_finite(self, kind: ColumnKind = "update") -> Site | None:
        """Gradients may overflow in a healthy run, since a GradScaler relies on that."""
        found = ((size_of(self.values) > _OVERFLOWN) & self.of_kind(kind)).nonzero().tolist()
        return self.columns[found[0][1]].at(found[0][0]) if found else None


@dataclass(frozen=True)
class StepOutputs(Outputs):
    """What a run has yielded, with its fingerprints."""

    prints: Prints
    returns: bool = False  # the outputs are what a function has returned, with each step's loss beside them
    is_run: ClassVar[bool] = True


def prints_of(outputs: Outputs) -> Prints:
    assert isinstance(outputs, StepOutputs)
    return outputs.prints


def size_of(projections: Tensor) -> Tensor:
    """About the norm of the tensor that has these projections."""
    return projections.double().square().mean(-1).sqrt()


def lined_up(prints: Prints, columns: Sequence[Column], steps: int) -> Tensor:
    """A run's values in these columns, and zero where it has none."""
    places = {column: at for at, column in enumerate(prints.columns)}
    padded = torch.nn.functional.pad(prints.values[:steps], (0, 0, 0, 1, 0, max(0, steps - len(prints.values))))
    return padded[:, [places.get(column, -1) for column in columns]]
