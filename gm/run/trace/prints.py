"""Fingerprints of what each step does: its modules' outputs, its gradients, and the change of each weight.

A weight's change is kept and not its value, since one step's weight decay is about the last bit of that value.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from gm.compare.comparators.elementwise import Elementwise
from gm.compare.outputs import Output, Outputs
from gm.schema import SUFFIXES, Column, ColumnKind, Settings, Site, Steps

_OVERFLOWN = 1e20  # what NaN or infinity gives a projection, also once a GradScaler's factor is taken out
# The names of clues. `ROWS` is the size of the batch, and the name of an optimizer's tensor follows `STATE`.
BATCH, ROWS, WEIGHTS, USED_GRADIENT, STATE = "(batch)", "(rows)", "(weights)", "(all weights)", "(state) "


@dataclass(frozen=True)
class Evaluation:
    """Outputs that get no gradient, as a sum over their rows. So their order and their batches make no difference."""

    total: Tensor
    rows: int
    elements: int

    @classmethod
    def of(cls, parts: Sequence[Evaluation]) -> Evaluation:
        total = torch.stack([each.total.cpu() for each in parts]).sum(0)
        return cls(total, sum(each.rows for each in parts), sum(each.elements for each in parts))


@dataclass(frozen=True)
class Prints:
    columns: tuple[Column, ...]  # in the order in which a step computes them
    values: Tensor  # [step, column, projection]; zero where a step has no such thing
    sizes: Mapping[str, float]  # about the norm of each tensor that the model holds
    losses: Sequence[tuple[int, int, float]] = ()  # each number that was differentiated, after its step and round
    evaluations: Mapping[int, Evaluation] = field(default_factory=dict)  # by the step that they come before
    settings: Settings = field(default_factory=dict)
    processes: int = 1
    is_unreduced: bool = False  # as in `Steps`
    apart_at: int | None = None  # the first step in which the ranks' optimizers get different gradients

    def of_kind(self, *kinds: ColumnKind) -> Tensor:
        return torch.tensor([column.kind in kinds for column in self.columns], dtype=torch.bool, device="cpu")

    @property
    def has_gradients(self) -> bool:
        return any(column.kind == "gradient" for column in self.columns)

    @property
    def first_losses(self) -> int:
        return sum(step == 0 for step, *_ in self.losses)

    @property
    def has_rounds(self) -> bool:
        """Whether some loss is computed after an update of its own step."""
        return any(round for _, round, _ in self.losses)

    def is_split_otherwise(self, then: Steps | None) -> bool:
        """Whether a batch is taken in other parts, so that no module's output can be set against its former."""
        then = then or Steps(0)
        return self.processes != then.processes or len({self.first_losses, then.losses} - {0}) > 1

    def path_of_evaluation(self, step: int) -> str:
        return f"{step}." * (step < len(self.values)) + SUFFIXES["evaluation"]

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
    """What a run has yielded or returned, with its fingerprints."""

    prints: Prints
    returns: bool = False  # the outputs are what a function has returned, with each step's loss beside them
    is_foreign: bool = False  # the golden that it meets is of another script
    is_run: ClassVar[bool] = True

    def with_what_steps_show(self) -> StepOutputs:
        """Each step's loss, if the run does not yield that, and its evaluations. The last one follows the last step."""
        prints, last = self.prints, len(self.prints.values) - 1
        own = self.with_beside("loss", {step: {"": prints.loss_of(step)} for step in range(last + 1) if self.returns})
        for step, each in prints.evaluations.items():
            path, site = prints.path_of_evaluation(step), Site(step=min(step, last), role="evaluation")
            own.by_path[path] = Output(path, Elementwise(), {"": each.total / each.rows}, site=site)
        return own

    def steps(self) -> Steps:
        """What both of a golden's records say."""
        prints = self.prints
        return Steps(
            len(prints.values),
            returns=self.returns,
            losses=prints.first_losses,
            processes=prints.processes,
            is_unreduced=prints.is_unreduced,
            evaluated={prints.path_of_evaluation(at): (e.rows, e.elements) for at, e in prints.evaluations.items()},
        )

    def unlike(self, then: Steps | None) -> dict[str, str]:
        """Another script may evaluate at other times, or pad otherwise. Rows that it loses are compared, and fail.

        That holds unless its batches are smaller, or it is only trying the evaluation out before its first step.
        """
        is_split = self.prints.is_split_otherwise(then)
        if then is None or not (self.is_foreign or is_split):
            return {}
        now, found, more_ranks = self.steps().evaluated, {}, self.prints.processes - then.processes
        for path in dict.fromkeys((*then.evaluated, *now)):
            (rows, elements), (before, their_elements) = (each.get(path, (0, 0)) for each in (now, then.evaluated))
            is_lost = (not is_split or (before - rows) * more_ranks > 0) and not path.startswith("0.")
            if not rows or not before:
                found[path] = "only one of the runs evaluates there"
            elif rows != before and not is_lost:
                found[path] = f"it has {rows} rows in place of {before}"
            elif rows == before and elements != their_elements:
                found[path] = "its rows are padded otherwise"
        return found


def setting_at(changes: Mapping[int, tuple[float, ...]], step: int) -> tuple[float, ...]:
    return changes.get(max((at for at in changes if at <= step), default=-1), ())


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
