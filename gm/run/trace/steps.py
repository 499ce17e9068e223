"""Recording the fingerprints of a run, step by step."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gm.run.dispatch import unobserved
from gm.run.steps.progress import Progress
from gm.run.stream import Crossing, Values
from gm.run.trace.prints import Prints, size_of
from gm.run.trace.recorder import Recorder, tensors_at
from gm.schema import PROJECTIONS, Column, Phase, Role, Site
from gm.tensors.batches import rows_of
from gm.tensors.fingerprint import bounded, fingerprint_each, plain_values, random_weights
from gm.tensors.kinds import comparable, has_memory, holds_values, is_dense, is_inexact, widened
from gm.tensors.tree import tensors_in

_SMALL = 1 << 16  # elements: up to here one product is faster than `fingerprint`, and its directions take 2 MB
_REORDERED = 1e-13  # of a tensor's size: beside other tensors, a GPU sums the same one in another order
_ROUNDS = 3  # updates of one step that are kept apart: a GAN makes two, and an epoch's further ones share the last


class StepRecorder(Recorder[Tensor]):
    """Keeps the projections of the step at hand, and a row for each earlier one.

    It is no interceptor of the pass. The driver tells it of module calls, and only in a pass with twins.
    """

    def __init__(self, progress: Progress, values: Values) -> None:
        super().__init__()
        assert progress.weights is not None
        self.progress, self.values, self.weights = progress, values, progress.weights
        self.last_seen: dict[str, Tensor] = {}  # the projections of each, after the last update
        self._rows: list[tuple[list[int], Tensor]] = []
        self._places: dict[Column, int] = {}
        self._losses: dict[int, list[tuple[bool, int, Tensor]]] = {}  # by step: whether it is aside, and its round
        self._settings: dict[str, set[float]] = {}  # of the optimizers that step now
        self._all_settings: dict[str, dict[int, set[float]]] = {}
        self._round, self._last_round, self._may_update, self._has_started = 0, 0, False, False
        self._take_updates()

    @property
    def has_gradients(self) -> bool:
        """Whether the step at hand has had a backward pass."""
        return any(site.role == "gradient" for site in self.kept)

    def loss(self) -> Tensor | None:
        """The sum of the numbers that the step at hand has differentiated."""
        own = [loss for _, loss in self._losses_of(self.progress.step)]
        with unobserved():
            return torch.stack([each.to(own[0].device) for each in own]).sum() if own else None

    def adopt(self, parameters: Iterable[Tensor]) -> None:
        """Follow the parameters of an optimizer that the model does not hold, such as those made inside the run."""
        self.weights.adopt(parameters)
        self.last_seen |= self._by_name({n: t for n, t in self.weights.compared().items() if n not in self.last_seen})

    def take_in(self, tensors: Iterable[Tensor]) -> None:
        """Follow those of a model that has appeared. Under a name that another had, they start afresh."""
        self.weights.adopt(())
        new, before, held = set(map(id, tensors)), self.last_seen, self.weights.compared()
        now = before | self._by_name({n: t for n, t in held.items() if n not in before or id(t) in new})
        self.last_seen = {name: now[name] for name in held}

    def rebase(self) -> None:
        """gm has changed the weights, which is no update."""
        self.last_seen = self._by_name(self.weights.compared())

    def module(self, crossing: Crossing, value: Any) -> Any:
        if self.progress.phase != "backward" and (crossing.leaving or crossing.caller is None):
            self.close_round()
            super().module(crossing, value)
        return value

    def site(self, module: str | None, role: Role, phase: Phase = "forward", name: str = "") -> Site:
        """All calls of a module between two updates share one."""
        return Site(phase=phase, module=module, call=self._round, role=role, name=name)

    def pick(self, value: Any, *, leaving: bool) -> list[Tensor]:
        return tensors_at(value, lambda t: is_inexact(t) and is_dense(t) and holds_values(type(t)), leaving=leaving)

    def keep(self, site: Site, owner: str | None, tensors: list[Tensor]) -> Tensor | None:
        total = self.kept.get(site)
        with unobserved():
            for row in self.project(tensors):
                total = row if total is None else total.roll(1) + row.to(total.device)
        return total

    def note(self, clue: str, rows: list[Tensor]) -> None:
        site = Site(role="clue", name=clue)
        if rows:
            with unobserved():
                self.kept[site] = _stacked([*rows, self.kept[site]] if site in self.kept else rows).sum(0)

    def note_setting(self, name: str, value: float) -> None:
        self._settings.setdefault(name, set()).add(value)

    def take_loss(self, roots: Any, upstream: Any, *, is_aside: bool) -> None:
        """One that is aside, as that of `autograd.grad` or of a part of the model, counts if the step has no other."""
        self._has_started = True
        weights = upstream if isinstance(upstream, (tuple, list)) else [upstream]
        with unobserved():
            for root, weight in itertools.zip_longest(tensors_in(roots), weights):
                if root is not None and has_memory(root):
                    loss = widened(self.values.of(root).detach()).real / self.progress.scale
                    if isinstance(weight, Tensor) and has_memory(weight) and weight.shape == root.shape:
                        loss = loss * widened(self.values.of(weight).detach()).real.to(loss.device)
                    entry = is_aside or root.numel() > 1, self._round, loss.sum()
                    self._losses.setdefault(self.progress.step, []).append(entry)

    def _losses_of(self, step: int) -> list[tuple[int, Tensor]]:
        own = self._losses.get(step, [])
        are_all_aside = all(is_aside for is_aside, *_ in own)
        return [(round, loss) for is_aside, round, loss in own if is_aside == are_all_aside]

    def close_round(self) -> None:
        """Start a new round if the weights have changed since the last backward pass."""
        if self._may_update and self._round < _ROUNDS - 1:
            trained = {n: t for n, t in self.weights.compared().items() if t.requires_grad and n in self.last_seen}
            now = self._by_name(trained)
            with unobserved():
                has_changed = bool(self._changes(now).any())
            if has_changed:
                self._take_updates()
                self._round += 1
        self._may_update = False

    def take_gradients(self, gradients: Mapping[str, Tensor], scale: float = 1.0) -> None:
        """Only the last of a round count, so that accumulating them in parts gives the same."""
        rows = self._by_name(dict(reversed(list(gradients.items()))))
        with unobserved():
            for name, row in zip(rows, _stacked(list(rows.values())) / scale, strict=True):
                self.kept[self.site(None, "gradient", "backward", name)] = row
        self._may_update = True

    def close_step(self, yielded: Any) -> None:
        self._take_updates()
        self._round, self._last_round = _ROUNDS - 1, self._round
        self.take(self.site(None, "result"), None, self.pick(yielded, leaving=True))
        with unobserved():
            self._rows.append((self._places_of(map(Column.of, self.kept)), _stacked(list(self.kept.values()))))
        self.kept, self._round, self._may_update, self._has_started = {}, 0, False, False
        self._take_settings()

    def close_run(self) -> None:
        """What changes the weights after the last step is one more round of it."""
        self._add_to_last_step(_ROUNDS, ("update",))

    def settle(self, *, starts_step: bool = False) -> None:
        """In a script, so is what changes them before the next step's forward pass, as an average of the weights."""
        if self.weights.appear_late and self._rows and not self._has_started:
            self.close_run()
        self._has_started |= starts_step

    def extend_step(self) -> None:
        """A further optimizer has updated weights from the gradients of the last step."""
        self._add_to_last_step(self._last_round, ("update", "clue"))
        self._take_settings()

    def _take_settings(self) -> None:
        for name, values in self._settings.items():
            self._all_settings.setdefault(name, {}).setdefault(len(self._rows) - 1, set()).update(values)
        self._settings = {}

    def _add_to_last_step(self, round: int, roles: tuple[Role, ...]) -> None:
        self._take_updates()
        changes = {site: self.kept.pop(site) for site in list(self.kept) if site.role in roles}
        if self._rows and changes:
            places, rows = self._rows.pop()
            places += self._places_of(
                Column(round, "update", s.name) if s.role == "update" else Column.of(s) for s in changes
            )
            with unobserved():
                self._rows.append((places, _stacked([*rows, *changes.values()])))

    def prints(self) -> Prints:
        """After the run."""
        values = torch.zeros(len(self._rows), len(self._places), PROJECTIONS, dtype=torch.float64, device="cpu")
        for step, (places, row) in enumerate(self._rows):
            values[step].index_add_(0, torch.tensor(places, dtype=torch.int64, device="cpu"), row.cpu())
        is_used = values.ne(0).any(2).any(0).tolist()
        used = (column for column, place in self._places.items() if is_used[place])
        columns = sorted(used, key=lambda column: column.order)
        losses = [(step, round, float(loss)) for step in self._losses for round, loss in self._losses_of(step)]
        sizes = dict(zip(self.last_seen, size_of(_stacked(list(self.last_seen.values()))).tolist(), strict=True))
        settings = {name: _turns(by_step) for name, by_step in self._all_settings.items()}
        return Prints(tuple(columns), values[:, [self._places[c] for c in columns]], sizes, losses, settings=settings)

    def _places_of(self, columns: Iterable[Column]) -> list[int]:
        return [self._places.setdefault(column, len(self._places)) for column in columns]

    def project(self, tensors: Collection[Tensor]) -> list[Tensor]:
        """Sharded and sparse ones may not fit in memory together once they are whole."""
        if len(tensors) > 1 and not all(is_dense(each) and self.weights.is_whole(each) for each in tensors):
            return [row for each in tensors for row in self.project([each])]
        wholes = [self.weights.whole(tensor, self.values) for tensor in tensors]
        with unobserved():
            return projected(wholes)

    def _by_name(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return dict(zip(tensors, self.project(tensors.values()), strict=True))

    def _changes(self, now: Mapping[str, Tensor]) -> Tensor:
        """Since they were last seen."""
        rows = _stacked(list(now.values()))
        changes = rows - _stacked([self.last_seen[name] for name in now]).to(rows.device)
        return changes.masked_fill_((size_of(changes) < _REORDERED * size_of(rows))[:, None], 0)

    def _take_updates(self) -> None:
        """Parameters come before buffers, which mostly follow from them."""
        now = self._by_name(dict(sorted(self.weights.compared().items(), key=lambda item: not item[1].requires_grad)))
        known = {name: row for name, row in now.items() if name in self.last_seen}
        with unobserved():
            for name, change in zip(known, self._changes(known), strict=True):
                self.kept[self.site(None, "update", "update", name)] = change
        self.last_seen |= now


def projected(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A row for each."""
    small = [at for at, t in enumerate(tensors) if t.numel() <= _SMALL and is_dense(t) and not t.is_complex()]
    rows = dict(zip(small, rows_of([comparable(tensors[at]) for at in small], _of_small), strict=True))
    others = iter(rows_of([plain_values(t) for at, t in enumerate(tensors) if at not in rows], fingerprint_each))
    return [rows[at] if at in rows else next(others)[1:] for at in range(len(tensors))]


def _of_small(tensors: Tensor) -> Tensor:
    flat = bounded(widened(tensors.reshape(len(tensors), 1, tensors.shape[1:].numel())))
    return (_directions(flat.device)[:, : flat.shape[2]] * flat).sum(2)


def _turns(by_step: Mapping[int, set[float]]) -> dict[int, tuple[float, ...]]:
    pairs = itertools.pairwise([(-1, set[float]()), *by_step.items()])
    return {step: tuple(sorted(filter(math.isfinite, now))) for (_, before), (step, now) in pairs if now != before}


def _stacked(rows: list[Tensor]) -> Tensor:
    """On the device of the first, so that a step need not wait for it."""
    if not rows:
        return torch.zeros(0, PROJECTIONS, dtype=torch.float64, device="cpu")
    device = rows[0].device
    return torch.stack([row if row.device == device else row.to(device) for row in rows])


@functools.cache
def _directions(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return random_weights("step prints", PROJECTIONS, _SMALL).to(device)
