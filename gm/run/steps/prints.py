"""Fingerprints of what each step does: its modules' outputs, its gradients, and the change of each weight.

A weight's change is kept and not its value, since one step's weight decay is about the last bit of that value.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from gm.compare.outputs import Outputs
from gm.run.boundary import tensors_at
from gm.run.steps.progress import Follower, Progress
from gm.run.stream import Crossing, Values, unobserved
from gm.schema import PROJECTIONS, Column, ColumnKind, Site
from gm.tensors import portable_rng
from gm.tensors.fingerprint import fingerprint
from gm.tensors.kinds import comparable, has_memory, holds_values, is_dense, is_inexact, widened
from gm.tensors.tree import tensors_in

_SMALL = 1 << 16  # elements: up to here one product is faster than `fingerprint`, and its directions take 2 MB
_NOT_FINITE = 1e30  # stands for NaN and infinity, as in `fingerprint`
_OVERFLOWN = 1e20  # that, also once a GradScaler's factor is taken out
_ROUNDS = 3  # updates of one step that are kept apart: a GAN makes two, and an epoch's further ones share the last


@dataclass(frozen=True)
class Prints:
    columns: tuple[Column, ...]  # in the order in which a step computes them
    values: Tensor  # [step, column, projection]; zero where a step has no such thing
    sizes: Mapping[str, float]  # about the norm of each tensor that the model holds
    losses: Sequence[tuple[int, int, float]] = ()  # each number that was differentiated, after its step and round

    def of_kind(self, *kinds: ColumnKind) -> Tensor:
        return torch.tensor([column.kind in kinds for column in self.columns], dtype=torch.bool, device="cpu")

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


class Recorder(Follower):
    """Takes the fingerprints of one run. It sees modules only if it is among the pass's interceptors."""

    def __init__(self, progress: Progress, values: Values) -> None:
        assert progress.weights is not None
        self.progress, self.values, self.weights = progress, values, progress.weights
        self._weights: dict[str, Tensor] = {}  # the projections of each, after the last update
        self._row: dict[Column, Tensor] = {}
        self._rows: list[tuple[list[int], Tensor]] = []
        self._places: dict[Column, int] = {}
        self._losses: list[tuple[int, int, Tensor]] = []
        self._round, self._may_update = 0, False
        self._take_updates()

    def adopt(self, parameters: Iterable[Tensor]) -> None:
        """Follow the parameters of an optimizer that the model does not hold, such as those made inside the run."""
        self.weights.adopt(parameters)
        self._weights |= {n: self._project(t) for n, t in self.weights.compared().items() if n not in self._weights}

    def rebase(self) -> None:
        """gm has changed the weights, which is no update."""
        self._weights = {name: self._project(tensor) for name, tensor in self.weights.compared().items()}

    def module(self, crossing: Crossing, value: Any) -> Any:
        if self.progress.phase != "backward" and (crossing.leaving or crossing.caller is None):
            self.close_round()
            self._add("output" if crossing.leaving else "input", crossing.name, value)
        return value

    def take_loss(self, roots: Any) -> None:
        with unobserved():
            for root in (each for each in tensors_in(roots) if each.numel() == 1 and has_memory(each)):
                self._losses.append(
                    (self.progress.step, self._round, widened(self.values.of(root).detach()).real / self.progress.scale)
                )

    def close_round(self) -> None:
        """Start a new round if the weights have changed since the last backward pass."""
        if self._may_update and self._round < _ROUNDS - 1:
            trained = {n: t for n, t in self.weights.compared().items() if t.requires_grad and n in self._weights}
            now, before = [self._project(t) for t in trained.values()], [self._weights[name] for name in trained]
            with unobserved():
                has_changed = not torch.equal(_stacked(now), _stacked(before))
            if has_changed:
                self._take_updates()
                self._round += 1
        self._may_update = False

    def take_gradients(self, gradients: Mapping[str, Tensor], scale: float = 1.0) -> None:
        """Only the last of a round count, so that accumulating them in parts gives the same."""
        for name, gradient in reversed(list(gradients.items())):
            row = self._project(gradient)
            with unobserved():
                self._row[Column(self._round, "gradient", name)] = row / scale
        self._may_update = True

    def close_step(self, yielded: Any) -> None:
        self._take_updates()
        self._round = _ROUNDS - 1
        self._add("yield", "", yielded)
        with unobserved():
            places = [self._places.setdefault(column, len(self._places)) for column in self._row]
            self._rows.append((places, _stacked(list(self._row.values()))))
        self._row, self._round, self._may_update = {}, 0, False

    def close_run(self) -> None:
        """What changes the weights after the last `yield` is one more round of the last step."""
        self._take_updates()
        with unobserved():
            changes: dict[Column, Tensor] = {}
            for column, row in self._row.items():
                if column.kind == "update":
                    last = Column(_ROUNDS, "update", column.name)
                    changes[last] = changes[last] + row if last in changes else row
            if self._rows and changes:
                places, rows = self._rows.pop()
                places += [self._places.setdefault(column, len(self._places)) for column in changes]
                self._rows.append((places, _stacked([*rows, *changes.values()])))

    def prints(self) -> Prints:
        """After the run."""
        values = torch.zeros(len(self._rows), len(self._places), PROJECTIONS, dtype=torch.float64, device="cpu")
        for step, (places, row) in enumerate(self._rows):
            values[step, places] = row.cpu()
        is_used = values.ne(0).any(2).any(0).tolist()
        used = (column for column, place in self._places.items() if is_used[place])
        columns = sorted(used, key=lambda column: column.order)
        losses = [(step, round, float(loss)) for step, round, loss in self._losses]
        sizes = dict(zip(self._weights, size_of(_stacked(list(self._weights.values()))).tolist(), strict=True))
        return Prints(tuple(columns), values[:, [self._places[c] for c in columns]], sizes, losses)

    def _project(self, tensor: Tensor) -> Tensor:
        whole = self.weights.whole(tensor)
        with unobserved():
            return _project(self.values.of(whole))

    def _take_updates(self) -> None:
        """Parameters come before buffers, which mostly follow from them."""
        for name, tensor in sorted(self.weights.compared().items(), key=lambda item: not item[1].requires_grad):
            now = self._project(tensor)
            with unobserved():
                if name in self._weights:
                    self._row[Column(self._round, "update", name)] = now - self._weights[name].to(now.device)
            self._weights[name] = now

    def _add(self, kind: ColumnKind, name: str, value: Any) -> None:
        floats = tensors_at(
            value, lambda t: is_inexact(t) and is_dense(t) and holds_values(type(t)), leaving=kind != "input"
        )
        column = Column(self._round, kind, name)
        with unobserved():
            for tensor in floats:
                row, before = self._project(tensor), self._row.get(column)
                self._row[column] = row if before is None else before.roll(1) + row.to(before.device)


def _project(tensor: Tensor) -> Tensor:
    if tensor.numel() > _SMALL or not is_dense(tensor) or tensor.is_complex():
        return fingerprint(tensor)[1:]
    flat = widened(comparable(tensor).reshape(-1)).nan_to_num(_NOT_FINITE, _NOT_FINITE, 0.0)
    flat.clamp_(-_NOT_FINITE, _NOT_FINITE)
    return (_directions(flat.device)[:, : flat.numel()] * flat).sum(1)


def _stacked(rows: list[Tensor]) -> Tensor:
    """On the device of the first, so that a step need not wait for it."""
    if not rows:
        return torch.zeros(0, PROJECTIONS, dtype=torch.float64, device="cpu")
    return torch.stack([row.to(rows[0].device) for row in rows])


@functools.cache
def _directions(device: torch.device) -> Tensor:
    """Of either sign, never near 0, and of variance 1."""
    with torch.inference_mode(False):
        values = torch.from_numpy(portable_rng.uniform("step prints", PROJECTIONS * _SMALL)).double() - 0.5
        return ((2 * values + values.sign() / 2) / (13 / 12) ** 0.5).view(PROJECTIONS, _SMALL).to(device)
