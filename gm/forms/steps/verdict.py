"""The verdict on a form of a run. Two runs drift apart in float32, so both are also made in float64.

The eager run has passed its reference check, and stands for that reference here.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gm.compare.bounds import FINE_FACTOR
from gm.compare.differences import failures
from gm.compare.expectation import Expectation
from gm.compare.kernel import clipped
from gm.compare.outputs import Outputs, with_values
from gm.deep.reference import FLOAT32_SLACK, reference_failures
from gm.environment.flags import STRICT, Flags
from gm.forms.comparison import Comparison, FormRuns, FormVerdict, Standard
from gm.forms.source import Move, Recipe
from gm.forms.steps.follow import Mark, Marks
from gm.names import step_of
from gm.result import Difference
from gm.run.blame import brief
from gm.run.nudge import LAST_BIT
from gm.run.steps.prints import size_of
from gm.schema import Golden, Phase
from gm.steps.passes import COMPARED_STEPS
from gm.steps.reference import PRINT_FLOOR, ZERO_GRADIENT, ZERO_UPDATE

_EXACT = Recipe(STRICT, torch.float64)
_SAMPLES = 2  # of four projections each: the eight that a limit needs
_ZERO = {"grad": ZERO_GRADIENT, "update": ZERO_UPDATE}  # of the step's largest of that kind
_PHASES: dict[str, Phase] = {"grad": "backward", "update": "update"}


def judge_run(runs: FormRuns, standard: Standard) -> FormVerdict:
    expected, precision = standard.expected, standard.expected.precision
    recipe = Recipe(Flags.of(precision))
    golden = runs.beside(recipe, expected.golden)
    real = runs.compare(recipe, golden, lambda own, _: failures(own, golden, precision, check_dtypes=False))
    sees = Expectation(golden, precision).least_seen(real.ranks[0], None)
    if standard.deep is False:
        return FormVerdict(real, ("output",), sees)
    try:
        exact = _in_float64(runs, expected)
    except Exception as error:  # the run or the form does not work in float64
        note = f"Only what the run yields was checked, and not its gradients and weights: in float64, {brief(error)}"
        return FormVerdict(real, ("output",), sees, gap=brief(error), caveats=(note,))
    early = [
        [each for each in own if not _may_be_drift(each, o)] for o, own in zip(real.ranks, real.by_rank, strict=True)
    ]
    sees = Expectation(golden.with_reference(exact.golden), precision).least_seen(real.ranks[0], FLOAT32_SLACK)
    return FormVerdict(exact if exact.failed else replace(real, by_rank=early), ("output", "reference"), sees)


def moment_of(difference: Difference) -> tuple[int, Phase]:
    """What a step yields comes from its forward pass, as a rule."""
    kind = difference.path.split(".")[1] if difference.check == "reference" and "." in difference.path else ""
    return step_of(difference.path) or 0, _PHASES.get(kind, "forward") if difference.kind == "distance" else "forward"


def first_of(differences: Sequence[Difference]) -> Difference:
    """They come in the order of the computation within each phase."""
    order = ("forward", *_PHASES.values())
    return min(differences, key=lambda each: (moment_of(each)[0], order.index(moment_of(each)[1])))


def _may_be_drift(difference: Difference, outputs: Outputs) -> bool:
    if difference.kind == "structure" or difference.source == "user":
        return False
    output = outputs.by_path.get(difference.path)
    is_finite = output is None or output.comparator.is_finite(output.fields)
    return is_finite and (step_of(difference.path) or 0) >= COMPARED_STEPS


def _in_float64(runs: FormRuns, expected: Expectation) -> Comparison:
    """Each rank's differences are those of its first step that fails."""
    limited: Golden = expected.reference or expected.golden
    steps, eager = limited.record.steps, runs.eager.product(_EXACT)
    end = (steps.lost_at if steps else None) or math.inf
    golden = with_values(limited, runs.outputs([eager])[0])
    moved = [runs.eager.product(replace(_EXACT, move=Move(sample, LAST_BIT))).marks for sample in range(_SAMPLES)]
    limits = _limits(eager.marks, moved)
    found = runs.compare(_EXACT, golden, lambda outputs, _: reference_failures(outputs, golden, FLOAT32_SLACK))
    by_rank = []
    for product, yielded in zip(runs.products(_EXACT), found.by_rank, strict=True):
        own = [
            each for each in (*yielded, *_departures(product.marks, eager.marks, limits)) if moment_of(each)[0] < end
        ]
        by_rank.append([each for each in own if moment_of(each)[0] == moment_of(first_of(own))[0]])
    return replace(found, by_rank=by_rank)


def _limits(marks: Marks, moved: Sequence[Marks]) -> dict[Mark, float]:
    sizes = {mark: _size(row) for mark, row in marks.items()}
    largest: dict[tuple[int, str], float] = {}
    for mark, size in sizes.items():
        largest[mark.step, mark.kind] = max(size, largest.get((mark.step, mark.kind), 0.0))
    return {
        mark: FINE_FACTOR * max(_size(other.get(mark, row) - row) for other in moved)
        + PRINT_FLOOR * sizes[mark]
        + _ZERO[mark.kind] * largest[mark.step, mark.kind]
        for mark, row in marks.items()
    }


def _departures(marks: Marks, eager: Marks, limits: dict[Mark, float]) -> list[Difference]:
    """A parameter that was split by hand has another shape, and shows only in what later steps yield."""
    errors = {mark: _size(marks[mark] - row) for mark, row in eager.items() if mark in marks}
    return [
        Difference(
            path=f"{mark.step}.{mark.kind}.{mark.name}",
            kind="distance",
            ratio=clipped(error / limits[mark] if limits[mark] else math.inf),
            detail=f"is off by about {error / max(_size(eager[mark]), _size(marks[mark])):.2g} of its size",
            error=clipped(error),
            limit=limits[mark],
            check="reference",
        )
        for mark, error in errors.items()
        if error > limits[mark]
    ]


def _size(projections: Tensor) -> float:
    return float(size_of(projections))
