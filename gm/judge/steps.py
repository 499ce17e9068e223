"""A run's gradients and updates in float64, against those of its reference.

A gradient that no update uses does not count. A `GradScaler` stays on in float64, where it changes nothing unless it is
misused, as by clipping before `unscale_`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from gm.compare.alignment import paired
from gm.compare.kernel import clipped
from gm.result import Difference
from gm.run.trace.prints import USED_GRADIENT, Prints, StepOutputs, lined_up, setting_at, size_of
from gm.schema import GRADIENTS, STEP_LIMITS, STEP_PRINTS, SUFFIXES, Column, Golden, Settings, Site, tensor_name
from gm.tensors.kinds import is_inexact

ZERO_GRADIENT = 1e-11  # of the largest gradient, or of a weight: float64's own rounding stays below this
_SAME_SETTING = 1e-6  # a schedule that is kept in float32, or restored from a checkpoint, is within this
_ZERO_UPDATE = 1e-7  # of the largest update: Adam divides a gradient of 1e-15 by its default `eps` of 1e-8


def first_over(
    outputs: StepOutputs, reference: Golden, slack: float, count: float
) -> tuple[list[Difference], Site | None]:
    """The differences of the first of `count` steps that fails, and the site at which the run starts to differ."""
    errors, limits, sizes, columns = _distances(outputs.prints, reference, count)
    limits, then = torch.maximum(slack * limits, _shared_tolerance(outputs) * sizes), reference.record.steps
    over, binds = errors > limits, _binding(columns) & ~_left_unused(columns, sizes)
    if outputs.prints.is_unreduced or (then and then.is_unreduced):  # Adam would hide a sum that is not divided
        binds |= binds.new_tensor([each.name == USED_GRADIENT for each in columns])
    step = next(iter((over & binds).nonzero()[:1, 0].tolist()), len(over))
    found = [
        _difference(columns[at].at(step), *(float(each[step, at]) for each in (errors, limits, sizes)))
        for at in (over & binds)[step : step + 1].nonzero()[:, 1].tolist()
    ]
    in_modules = torch.tensor([each.kind in ("input", "output") for each in columns], dtype=torch.bool, device="cpu")
    in_modules &= not outputs.prints.is_split_otherwise(then)
    first = (over & (binds | in_modules))[: step + 1].nonzero()[:1].tolist()
    return found, columns[first[0][1]].at(first[0][0]) if first else None


def _shared_tolerance(outputs: StepOutputs) -> float:
    """The `rtol` that the user allows all of a run's floats. That of a single metric says nothing of its weights."""
    floats = (each for each in outputs if not each.is_beside and any(map(is_inexact, each.fields.values())))
    tolerances = [each.tolerance for each in floats] or [each.tolerance for each in outputs if not each.is_beside]
    return min((each.rtol if each else 0.0 for each in tolerances), default=0.0)


def other_clues(prints: Prints, reference: Golden, slack: float, step: int) -> set[str]:
    """Those that are not as they were in this step. The state of an optimizer that has none yet counts as zero."""
    errors, limits, _, columns = _distances(prints, reference, step + 1)
    pairs = zip(columns, (errors > slack * limits)[step:].any(0).tolist(), strict=True)
    return {column.name for column, is_over in pairs if is_over and column.kind == "clue"}


def other_settings(now: Settings, before: Settings, step: int) -> dict[str, list[tuple[float, ...]]]:
    """The optimizers' that differ in this step, with their values now and before. The learning rate comes first."""
    found = {}
    for name in sorted(now.keys() & before.keys(), key=lambda name: (name != "lr", name)):
        own, theirs = (setting_at(each[name], step) for each in (now, before))
        pairs = zip(own, theirs, strict=False)
        if len(own) != len(theirs) or not all(math.isclose(a, b, rel_tol=_SAME_SETTING) for a, b in pairs):
            found[name] = [own, theirs]
    return found


def as_summed(outputs: StepOutputs, reference: Golden) -> StepOutputs:
    """The ranks' losses are kept as a mean, and a script may mean their sum. Its gradients then show if it does."""
    prints, then = outputs.prints, reference.record.steps
    stored = reference.tensors.get(tensor_name(f"0.{SUFFIXES['loss']}", ""))
    if then is None or stored is None or not (outputs.is_foreign or prints.processes != then.processes):
        return outputs
    ways = itertools.product((1, prints.processes), (1, then.processes))
    now, before = min(ways, key=lambda way: abs(float(prints.loss_of(0)) * way[0] / way[1] - float(stored)))
    if now == before == 1:
        return outputs
    factor = (now if prints.is_unreduced else 1) / (before if then.is_unreduced else 1)
    values = torch.where(prints.of_kind("gradient")[:, None], prints.values * factor, prints.values)
    losses = [(step, round, loss * now / before) for step, round, loss in prints.losses]
    return replace(outputs, prints=replace(prints, values=values, losses=losses)).with_what_steps_show()


def step_ratios(prints: Prints, old: Golden) -> list[float]:
    """Each step's worst gradient or update in float64 as a multiple of its limit, if the run trains."""
    assert old.record.steps is not None
    errors, limits, sizes, columns = _distances(prints, old, old.record.steps.lost_at or math.inf)
    ratios = (errors / limits).nan_to_num(0.0).masked_fill(_left_unused(columns, sizes), 0)[:, _binding(columns)]
    return [clipped(ratio) for ratio in ratios.amax(1).tolist()] if ratios.numel() else []


def stored_prints(reference: Golden) -> Prints:
    steps = reference.record.steps
    assert steps is not None
    values, sizes = reference.tensors[STEP_PRINTS].double(), dict.fromkeys(steps.tensors, 0.0)
    return Prints(steps.columns, values, sizes, processes=steps.processes, is_unreduced=steps.is_unreduced)


def _distances(prints: Prints, reference: Golden, count: float) -> tuple[Tensor, Tensor, Tensor, list[Column]]:
    """Errors, limits and sizes by step and column, over the tensors and modules that both runs have."""
    names, then = _names_now(prints, reference), stored_prints(reference)
    length, limits = int(min(count, len(then.values), len(prints.values))), reference.tensors[STEP_LIMITS].double()
    kept = [at for at, each in enumerate(then.columns) if not each.is_weight or each.name in names]
    renamed = (then.columns[at] for at in kept)
    own = tuple(msgspec.structs.replace(each, name=names[each.name]) if each.is_weight else each for each in renamed)
    then = Prints(own, torch.cat([then.values, limits[..., None]], 2)[:, kept], then.sizes)  # the limit comes last
    if _rounds_of(then) != _rounds_of(prints) and _rounds_of(then).keys() == _rounds_of(prints).keys():
        shared = _used_gradients(then).keys() & _used_gradients(prints).keys()
        then, prints = _in_one_round(then, shared), _in_one_round(prints, shared)
    known, now = set(names.values()), set(prints.columns)
    found = dict.fromkeys(each for each in then.columns if each.is_weight or each in now)
    found |= dict.fromkeys(each for each in prints.columns if each.is_weight and each.name in known)
    trained = {column.name for column in found if column.kind == "gradient"}
    # An average of the weights follows from them, and comes after them.
    columns = sorted(found, key=lambda column: (column.order, column.is_weight and column.name not in trained))
    before, after = lined_up(then, columns, length), lined_up(prints, columns, length)
    sizes = torch.maximum(size_of(before[..., :-1]), size_of(after))
    limits = torch.maximum(before[..., -1], zero_floor(columns, sizes, prints.sizes))
    return size_of(after - before[..., :-1]), limits, sizes, columns


def _rounds_of(prints: Prints) -> dict[str, set[int]]:
    """In which each tensor is updated."""
    found: dict[str, set[int]] = {}
    for column in prints.columns:
        if column.kind == "update":
            found.setdefault(column.name, set()).add(column.round)
    return found


def _used_gradients(prints: Prints) -> dict[str, Column]:
    """Of the tensors that a step updates once."""
    rounds = _rounds_of(prints)
    return {c.name: c for c in prints.columns if c.kind == "gradient" and rounds.get(c.name) == {c.round}}


def _in_one_round(prints: Prints, gradients: Collection[str]) -> Prints:
    """Each step's whole updates and clues, and these gradients. A frozen model hides where a round ends."""
    used, sums = _used_gradients(prints), dict[Column, Tensor]()
    for at, column in enumerate(prints.columns):
        if column.kind in ("update", "clue") or (column.name in gradients and used.get(column.name) == column):
            merged = msgspec.structs.replace(column, round=0)
            sums[merged] = prints.values[:, at] + sums.get(merged, 0)
    return Prints(tuple(sums), torch.stack(list(sums.values()), 1), prints.sizes)


def zero_floor(columns: Sequence[Column], sizes: Tensor, weights: Mapping[str, float]) -> Tensor:
    """The least limits, for a gradient that is zero in exact arithmetic and for the update that follows from it."""
    is_gradient = torch.tensor([column.kind == "gradient" for column in columns], dtype=torch.bool, device="cpu")
    largest = torch.nn.functional.pad(sizes * is_gradient, (0, 1)).amax(1, keepdim=True).cummax(0).values
    held = sizes.new_tensor([weights.get(column.name, 0.0) for column in columns])
    trained = {column.name for column in columns if column.kind == "gradient"}
    is_update = torch.tensor([column.kind == "update" for column in columns], dtype=torch.bool, device="cpu")
    is_trained = is_update & torch.tensor(
        [column.name in trained for column in columns], dtype=torch.bool, device="cpu"
    )
    longest = torch.nn.functional.pad(sizes * is_trained, (0, 1)).amax(1, keepdim=True)
    return ZERO_GRADIENT * (largest * is_gradient + held * is_update) + _ZERO_UPDATE * longest * is_trained


def _names_now(prints: Prints, reference: Golden) -> dict[str, str]:
    """Each tensor's name now. Under other names, tensors are known by their first gradients and updates."""
    then = stored_prints(reference)
    if then.sizes.keys() == prints.sizes.keys():
        return {name: name for name in then.sizes}
    names = paired(_first_changes(prints), _first_changes(then))
    gone = [name for name in then.sizes if name not in names]
    new = [name for name in prints.sizes if name not in names.values()]
    if set(gone) != set(new) and len(gone) == len(new):  # a fault has changed them, and they are taken in their order
        return names | dict(zip(gone, new, strict=True))
    return names | {name: name for name in set(gone) & set(new)}


def _first_changes(prints: Prints) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for at, column in enumerate(prints.columns):
        if column.is_weight and prints.values[0, at].any():
            found.setdefault(column.name, prints.values[0, at])
    return found


def _binding(columns: Sequence[Column]) -> Tensor:
    """Updates, and the gradients that they use. A module's output only gives the place: a refactor may change it."""
    updated = {(column.round, column.name) for column in columns if column.kind == "update"}
    trained = {(column.round, column.name) for column in columns if column.kind == "gradient"}
    rounds = {round for round, _ in updated & trained}
    used = updated | {(round, name) for round, name in trained if round not in rounds}
    return torch.tensor([c.is_weight and (c.round, c.name) in used for c in columns], dtype=torch.bool, device="cpu")


def _left_unused(columns: Sequence[Column], sizes: Tensor) -> Tensor:
    """By step: the gradients of the weights that stay while others are updated, as a discriminator's do."""
    places: dict[str, list[int]] = {}
    for at, column in enumerate(columns):
        if column.kind == "update":
            places.setdefault(column.name, []).append(at)
    moves = {c.name: sizes[:, places.get(c.name, [])].gt(0).any(1) for c in columns if c.kind == "gradient"}
    unused = torch.zeros_like(sizes, dtype=torch.bool)
    some_move = torch.stack(list(moves.values())).any(0) if moves else None
    for at, column in enumerate(columns):
        if column.kind == "gradient" and some_move is not None:
            unused[:, at] = some_move & ~moves[column.name]
    return unused


def _difference(site: Site, error: float, limit: float, size: float) -> Difference:
    return Difference(
        path=path_of(site),
        kind="distance",
        ratio=clipped(error / limit if limit else math.inf),
        detail=f"is off by about {error / size:.2g} of its size",
        error=clipped(error),
        limit=limit,
        check="reference",
        site=site,
    )


def path_of(site: Site) -> str:
    """Of one step's gradient or update."""
    return f"{site.step}.{GRADIENTS if site.role == 'gradient' else site.role}.{site.name}"
