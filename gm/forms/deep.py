"""The checks of one call of a form that may lose nothing: its output, a copy with more bits, and its own rounding."""

from __future__ import annotations

import functools
from dataclasses import replace

import msgspec

from gm.compare.comparators.base import tensors_of
from gm.compare.differences import failures, is_identical
from gm.compare.expectation import Expectation
from gm.compare.kernel import clipped
from gm.compare.outputs import Outputs
from gm.compare.recorded import as_recorded
from gm.forms.comparison import Comparison, EagerPass, FormRuns, FormVerdict
from gm.forms.source import Conditions
from gm.forms.steps.reference import in_float64
from gm.forms.ties import shown_tie, tied_decision
from gm.judge.course import off_course
from gm.judge.departure import FLOAT32_SLACK, reference_failures
from gm.judge.faults import Fault
from gm.judge.passes import COMPARED_STEPS
from gm.judge.rounding import worse_rounding
from gm.judge.ties import may_be_drift
from gm.limits import COURSE_GRADIENTS
from gm.result import BLUNT, Difference
from gm.run.blame import brief
from gm.run.nudge import Perturbation
from gm.run.trace.prints import Prints, prints_of
from gm.schema import Golden

_MANY = 64  # elements: fewer can have the same 16 bits by luck, as a loss often has


def check_exactly(runs: FormRuns, conditions: Conditions, golden: Golden, passed: EagerPass) -> FormVerdict:
    """The output check. Where that is blunt, or may fail by rounding alone, the deep checks too."""
    eager, precision = runs.eager, passed.expected.precision
    is_coarse = eager.unit(conditions) is not None or eager.is_run
    same_dtypes = (
        conditions.dtype is None and not (eager.is_elsewhere and conditions.flags.autocast) and not eager.is_run
    )
    judge = functools.partial(failures, precision=precision, check_dtypes=same_dtypes)
    real = runs.compare(conditions, golden, judge)
    if real.failed and passed.tie and not runs.compare(conditions, runs.beside(conditions, golden), judge).failed:
        real = replace(real, tie=passed.tie)
    sees = Expectation(golden, precision).least_seen(real.ranks[0], None)
    if real.failed and not is_coarse and passed.deep is not False:
        real = replace(real, tie=shown_tie(runs, real, precision))
    is_needed = is_coarse if real.failed else passed.deep or sees > BLUNT or eager.is_run
    if passed.deep is False or not is_needed:
        return FormVerdict(real, ("output",), sees, tie=real.tie)
    try:
        sharp = in_float64(runs, passed.expected) if eager.is_run else _in_float32(runs, conditions, passed.expected)
    except Exception as error:  # the model or the form does not run with more bits
        return FormVerdict(real, ("output",), sees, brief(error), tie=real.tie)
    if sharp.failed and not eager.is_run:
        sharp = replace(sharp, tie=shown_tie(runs, sharp, "fp32"))
    if sharp.failed:
        return FormVerdict(sharp, ("output", "reference"), sees)
    slack = FLOAT32_SLACK if eager.is_run else 1.0
    sharply = Expectation(golden.with_reference(sharp.golden), precision).least_seen(real.ranks[0], slack)
    if eager.is_run:
        seen = sharply if eager.unit(conditions) is None else COURSE_GRADIENTS.floor()
        found = _without_drift(runs, real, sharp.conditions)
        return FormVerdict(found, ("output", "reference", "operators"), seen, is_coarse=seen > sharply)
    if real.failed and not _has_the_same_result(runs, real):  # the float32 copy is the experiment
        real = replace(real, tie=tied_decision(runs, real, precision))
    if real.failed or not is_coarse or precision == "tf32":
        return FormVerdict(real, ("output", "reference"), sharply, tie=real.tie or sharp.tie)
    found, least = by_rounding(runs, real)
    seen = float(f"{max(sharply, min(sees, least)):.2g}")
    return FormVerdict(
        found, ("output", "reference", "operators"), seen, is_coarse=seen > sharply, tie=real.tie or sharp.tie
    )


def _has_the_same_result(runs: FormRuns, real: Comparison) -> bool:
    """Whether the forward pass gives the eager model's very bits, and so has taken the same decisions."""
    eager = runs.without_gradients().covered(runs.beside(real.conditions, real.golden))
    results = (Outputs(each.layout, {o.path: o for o in each if not o.is_beside}) for each in real.ranks)
    count = sum(t.numel() for o in real.ranks[0] if not o.is_beside for t in tensors_of(o.fields).values())
    return count >= _MANY and all(is_identical(each, eager) for each in results)


def _in_float32(runs: FormRuns, conditions: Conditions, expected: Expectation) -> Comparison:
    target = runs.eager.sharp(expected.reference, gradients=runs.has_gradients)
    return runs.compare(replace(runs.eager.in_float32, no_grad=conditions.no_grad), target, _sharply)


def _sharply(outputs: Outputs, golden: Golden) -> list[Difference]:
    """The form itself ran in float32, which a difference of the reference check would deny."""
    return [msgspec.structs.replace(each, check="output") for each in reference_failures(outputs, golden)]


def by_rounding(runs: FormRuns, real: Comparison) -> tuple[Comparison, float]:
    """With the first output that rounds worse than the eager model's, and the smallest change that would."""
    eager, conditions = runs.eager, real.conditions
    may_tip = bool(real.tie) or eager.can_tip(replace(conditions, is_second=False, no_grad=False))
    may_tip = may_tip and not _has_the_same_result(runs, real)  # no engine replays decisions
    wide = replace(eager.in_float32, no_grad=conditions.no_grad, is_second=conditions.is_second)
    trusted, exact = (as_recorded(runs.of_eager(each), real.golden) for each in (conditions, wide))
    unit, by_rank, least = eager.unit(conditions) or 0, [], 0.0
    for outputs in real.ranks:
        fault, seen = worse_rounding(
            as_recorded(outputs, real.golden), trusted, exact, unit, may_round_more=True, may_tip=may_tip
        )
        by_rank.append([_as_difference(fault)] if fault else [])
        least = max(least, seen)
    return replace(real, by_rank=by_rank, tie=None) if any(by_rank) else real, least


def _as_difference(fault: Fault) -> Difference:
    error, limit = fault.error.rms, fault.limit.rms
    detail = f"is off by {100 * error:.2g}% of its size, far more than the eager model's"
    return Difference(
        path=fault.path, kind="distance", ratio=clipped(error / limit), detail=detail, limit=limit, site=fault.site
    )


def _without_drift(runs: FormRuns, real: Comparison, exact: Conditions) -> Comparison:
    """A run that agrees in float64, starts as the eager one does and keeps its course, may drift by any amount."""
    early = [
        [each for each in own if not _may_be_drift(each, outputs)]
        for outputs, own in zip(real.ranks, real.by_rank, strict=True)
    ]
    if any(early):
        return replace(real, by_rank=early)

    def eager(move: Perturbation | None) -> Prints:
        return prints_of(runs.of_eager(replace(real.conditions, move=move)))

    ranks, wide = [prints_of(outputs) for outputs in real.ranks], prints_of(runs.of_eager(exact))
    return replace(real, by_rank=off_course(ranks, wide, eager, exact.held))


def _may_be_drift(difference: Difference, outputs: Outputs) -> bool:
    output = outputs.by_path.get(difference.path)
    is_finite = output is None or output.comparator.is_finite(output.fields)
    return is_finite and may_be_drift([difference]) and (difference.site.step or 0) >= COMPARED_STEPS
