"""The reference check of a run: what it yields, its gradients and its updates in float64, step by step."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import msgspec
import torch
from torch import Tensor

from gm.compare.differences import metrics_of
from gm.compare.kernel import clipped
from gm.compare.outputs import Outputs, stored_outputs
from gm.deep.reference import FLOAT32_SLACK, reference_failures, slack_of, stored_failures
from gm.names import step_of
from gm.result import Difference
from gm.run.nudge import LAST_BIT, Nudge
from gm.run.steps.prints import Prints, StepOutputs, lined_up, size_of
from gm.run.steps.progress import FirstSteps
from gm.schema import STEP_LIMITS, STEP_PRINTS, Column, Golden
from gm.steps.passes import StepFloat64, prints_of
from gm.steps.ties import Ties

ZERO_GRADIENT = 1e-11  # of the largest gradient, or of a weight: float64's own rounding stays below this
ZERO_UPDATE = 1e-7  # of the largest update: Adam divides a gradient of 1e-15 by its default `eps` of 1e-8
PRINT_FLOOR = 16 * LAST_BIT  # of a fingerprint, which is stored in float32: the least relative limit of any output
_TIE_TRIES = 12  # a last bit tips a tied decision back a third of the time or more, so 99 of 100 are found
_MOST_TIES = 16  # each costs some passes; other last bits of the weights tip a few in 300 steps of a small network
_SEARCH_BITS = 16  # a decision that so many last bits do not tip is no tie


@dataclass(frozen=True)
class Departure:
    """Where a run first leaves its reference."""

    step: int
    column: Column | None  # None if only what it yields differs


@dataclass(frozen=True)
class Comparison:
    differences: list[Difference] = field(default_factory=list)  # of the first step that fails, and the first yield
    failed_step: int = 0
    departure: Departure | None = None  # it may be earlier, in a module whose output alone fails nothing
    tie: str | None = None
    slack: float = 1.0


def check_steps(float64: StepFloat64, reference: Golden) -> Comparison:
    """Raises `Unavailable` if the run does not work in float64."""
    run = float64.run()
    slack = slack_of(run, reference)
    first = found = compare_steps(run.outputs, reference, slack)
    ties, places = float64.ties, list[str]()
    while found.differences and len(places) < _MOST_TIES:
        tipped = _tipped_back(float64, ties, reference, found)
        if tipped is None:
            break
        ties, step = tipped[0], found.failed_step
        places.append(f"{tipped[1]} at step {step}")
        found = compare_steps(float64.again([ties]), reference, slack)
        if found.differences and found.failed_step <= step:
            return first
    return found if found.differences else replace(found, tie=places[0] if places else None)


def compare_steps(outputs: Outputs, reference: Golden, slack: float, count: float = math.inf) -> Comparison:
    """The first `count` steps. Those in which last bits decide the whole run are left out."""
    steps = reference.record.steps
    if steps is None:  # the golden is of a model that returned, so only the results can be compared
        return Comparison(reference_failures(outputs, reference, slack), slack=slack)
    count = min(count, steps.lost_at or math.inf)
    yielded = _yield_failures(outputs, reference, slack, count)
    errors, limits, sizes, columns = _distances(prints_of(outputs), reference, count)
    widest = max((output.tolerance.rtol for output in outputs if output.tolerance), default=0.0)
    limits = torch.maximum(slack * limits, widest * sizes)
    over = errors > limits
    binding = over & _binding(columns)
    failed = [*(_step(each, steps.count) for each in yielded[:1]), *binding.nonzero()[:1, 0].tolist()]
    if not failed:
        return Comparison(slack=slack)
    step = min(failed)
    inner = [
        _difference(step, columns[at], *(float(each[step, at]) for each in (errors, limits, sizes)))
        for at in binding[step : step + 1].nonzero()[:, 1].tolist()
    ]
    in_modules = over & torch.tensor(
        [column.kind in ("input", "output") for column in columns], dtype=torch.bool, device="cpu"
    )
    first = next(iter((binding | in_modules)[: step + 1].nonzero().tolist()), None)
    departure = Departure(first[0], columns[first[1]]) if first else Departure(step, None)
    shown = [each for each in yielded if _step(each, steps.count) == _step(yielded[0], steps.count)]
    differences = sorted([*inner, *shown], key=lambda each: _step(each, steps.count))
    return Comparison(differences, step, departure, slack=slack)


def stored_differences(new: Golden, old: Golden, outputs: Outputs) -> list[Difference]:
    """How the references of two goldens disagree. `outputs` are the new one's, and bring the user's options."""
    mine, theirs = new.reference, old.reference
    assert mine is not None and theirs is not None
    if mine.record.steps is None:
        return stored_failures(new, old, outputs)
    tolerances = {output.path: output.tolerance for output in outputs}
    own = {o.path: replace(o, tolerance=tolerances.get(o.path)) for o in stored_outputs(mine, metrics_of(outputs))}
    slack = FLOAT32_SLACK if mine.record.unavailable or theirs.record.unavailable else 1.0
    return compare_steps(StepOutputs(mine.record.layout, own, _stored_prints(mine)), theirs, slack).differences


def step_ratios(new: Golden, old: Golden) -> list[float]:
    """For two references: each step's worst gradient or update as a multiple of its limit, if the run trains."""
    if new.record.steps is None or old.record.steps is None:
        return []
    errors, limits, _, columns = _distances(_stored_prints(new), old, old.record.steps.lost_at or math.inf)
    ratios = (errors / limits).nan_to_num(0.0)[:, _binding(columns)]
    return [clipped(ratio) for ratio in ratios.amax(1).tolist()] if ratios.numel() else []


def _stored_prints(reference: Golden) -> Prints:
    steps = reference.record.steps
    assert steps is not None
    return Prints(steps.columns, reference.tensors[STEP_PRINTS].double(), dict.fromkeys(steps.tensors, 0.0))


def _tipped_back(float64: StepFloat64, ties: Ties, reference: Golden, found: Comparison) -> tuple[Ties, str] | None:
    """Decisions with which the same code gets through the step that failed, if other last bits give such."""
    step, own = found.failed_step, ties.at(found.failed_step)

    def attempt(nudge: Nudge) -> tuple[Outputs, Ties, str | None]:
        other = Ties(ties.steps[:step])
        outputs = float64.again([FirstSteps(step + 2), other], nudge)  # the last step goes on after its `yield`
        return outputs, other, own.first_other(other.at(step))

    if not (own.small or own.others.taken):
        return None
    if not any(attempt(Nudge(0, sign * _SEARCH_BITS * LAST_BIT))[2] for sign in (1, -1)):
        return None
    for sample in range(_TIE_TRIES):
        outputs, other, place = attempt(Nudge(sample // 2, (-1) ** sample * (1 + sample // 4) * LAST_BIT))
        if place and not compare_steps(outputs, reference, found.slack, step + 1).differences:
            return Ties(other.steps[: step + 1]), place
    return None


def _yield_failures(outputs: Outputs, reference: Golden, slack: float, count: float) -> list[Difference]:
    """In the order of the steps."""
    assert reference.record.steps is not None
    total = reference.record.steps.count

    def is_compared(path: str) -> bool:
        step = step_of(path)
        return (total - 1 if step is None else step) < count

    kept = tuple(output for output in reference.record.outputs if is_compared(output.path))
    stored = Golden(msgspec.structs.replace(reference.record, outputs=kept), reference.tensors)
    own = Outputs(outputs.layout, {output.path: output for output in outputs if is_compared(output.path)})
    return sorted(reference_failures(own, stored, slack), key=lambda each: _step(each, total))


def _distances(prints: Prints, reference: Golden, count: float) -> tuple[Tensor, Tensor, Tensor, list[Column]]:
    """Errors, limits and sizes by step and column, over the tensors and modules that both runs have."""
    steps = reference.record.steps
    assert steps is not None
    names, length = _renamed(steps.tensors, list(prints.sizes)), int(min(count, steps.count, len(prints.values)))
    own, places = set(prints.columns), {}
    for at, column in enumerate(steps.columns):
        if column.is_weight and column.name in names:
            places[msgspec.structs.replace(column, name=names[column.name])] = at
        elif not column.is_weight and column in own:
            places[column] = at
    known = set(names.values())
    new = [column for column in prints.columns if column.is_weight and column.name in known and column not in places]
    columns = sorted([*places, *new], key=lambda column: column.order)
    chosen = [places.get(column, -1) for column in columns]
    stored = torch.nn.functional.pad(reference.tensors[STEP_PRINTS][:length].double(), (0, 0, 0, 1))[:, chosen]
    limits = torch.nn.functional.pad(reference.tensors[STEP_LIMITS][:length].double(), (0, 1))[:, chosen]
    now = lined_up(prints, columns, length)
    sizes = torch.maximum(size_of(stored), size_of(now))
    return size_of(now - stored), torch.maximum(limits, zero_floor(columns, sizes, prints.sizes)), sizes, columns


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
    return ZERO_GRADIENT * (largest * is_gradient + held * is_update) + ZERO_UPDATE * longest * is_trained


def _renamed(then: Sequence[str], now: Sequence[str]) -> dict[str, str]:
    """Each tensor's name now. If there are as many under other names, they are taken to be in the same order."""
    if set(then) != set(now) and len(then) == len(now):
        return dict(zip(then, now, strict=True))
    return {name: name for name in set(then) & set(now)}


def _binding(columns: Sequence[Column]) -> Tensor:
    """Updates, and the gradients that they use. A module's output only gives the place: a refactor may change it."""
    updated = {(column.round, column.name) for column in columns if column.kind == "update"}
    trained = {(column.round, column.name) for column in columns if column.kind == "gradient"}
    rounds = {round for round, _ in updated & trained}
    used = updated | {(round, name) for round, name in trained if round not in rounds}
    return torch.tensor([c.is_weight and (c.round, c.name) in used for c in columns], dtype=torch.bool, device="cpu")


def _difference(step: int, column: Column, error: float, limit: float, size: float) -> Difference:
    return Difference(
        path=f"{step}.{'grad' if column.kind == 'gradient' else 'update'}.{column.name}",
        kind="distance",
        ratio=clipped(error / limit if limit else math.inf),
        detail=f"is off by about {error / size:.2g} of its size",
        error=clipped(error),
        limit=limit,
        check="reference",
    )


def _step(difference: Difference, count: int) -> int:
    step = step_of(difference.path)
    return count - 1 if step is None else step
