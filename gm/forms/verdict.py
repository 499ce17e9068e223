"""The checks of one form of a model whose eager run has passed.

output     the form as it is, on the case's inputs and then on other values
reference  a copy with more bits: float32 for a pass, and float64 for a run
operators  its own rounding, beside that of the eager model
"""

from __future__ import annotations

import functools
from dataclasses import replace

import msgspec

from gm.compare.differences import failures, is_identical, metrics_of
from gm.compare.expectation import Expectation
from gm.compare.kernel import clipped
from gm.compare.outputs import Outputs, stored_outputs
from gm.compare.recorded import as_recorded, with_values
from gm.environment.flags import Flags
from gm.forms.budget import doubts, spent
from gm.forms.comparison import Comparison, EagerPass, FormRuns, FormVerdict
from gm.forms.second_call import left_as_they_are
from gm.forms.source import Conditions
from gm.forms.steps.course import LEAST_GRADIENT_SHARE, off_course
from gm.forms.steps.reference import in_float64
from gm.forms.ties import shown_tie, tied_decision
from gm.judge.departure import FLOAT32_SLACK, reference_failures
from gm.judge.faults import Fault
from gm.judge.modules import floor_of
from gm.judge.passes import COMPARED_STEPS
from gm.judge.rounding import worse_rounding
from gm.judge.ties import may_be_drift
from gm.key import Precision
from gm.measure.reference import is_finite
from gm.result import BLUNT, Difference
from gm.run.blame import brief, is_theirs
from gm.schema import Golden

_SECOND_BUDGET = 2  # times the budget, which was set for the first inputs, as a quantiser's ranges may have been
_UNMOVED_BUDGET = 0.1  # of the budget: a change of that size moves some element by a step of its quantiser
_NO_GRADIENTS = "The form's output is outside of autograd, so its gradients were not checked."
_ONLY_ONCE = "The other values that gm made for the inputs do not suit the model, so the form was called only once."
_KEPT = "gm has no other values for {}, so a form that keeps that from its conversion would pass."
_ONLY_EAGER = (
    "The form ran all of the eager model's Python code, and gave the very same result. Make sure that `convert` "
    "changes the model, and that the form does not fall back to it."
)


def judge_form(runs: FormRuns, passed: EagerPass) -> FormVerdict:
    engine, eager, precision = runs.engine, runs.eager, passed.expected.precision
    conditions = eager.in_float32 if engine.is_float32_only else Conditions(Flags.of(precision))
    second = None if eager.yields else _second_call(runs, conditions)  # a run calls its model in each step
    products = [each.first or each for each in runs.products(second or conditions)]
    caveats = [caveat for product in products for caveat in product.caveats]
    caveats += [_ONLY_ONCE] * (not second and not eager.yields)
    if second and not engine.is_built_in and (kept := left_as_they_are(eager.inputs)):
        caveats.append(_KEPT.format(" and ".join(f"input.{path}" for path in kept)))
    if not engine.is_built_in and len(products) == 1 and products[0].gradients is None:
        runs.has_gradients = False
        caveats += [_NO_GRADIENTS] * (eager.options.backward and not engine.form.budget)
    golden = runs.covered(passed.expected.golden)
    golden = runs.beside(conditions, golden) if eager.draws or eager.yields else golden
    if budget := engine.form.budget:
        lossy = runs.compare(conditions, golden, functools.partial(spent, precision=precision, budget=budget))
        verdict = FormVerdict(lossy, ("output",), budget)
        if not lossy.failed:
            caveats += doubts(stored_outputs(golden, metrics_of(lossy.ranks[0])), lossy.differences, budget)
    else:
        verdict = _exactly(runs, conditions, golden, passed)
    if second and not verdict.decisive.failed:
        verdict = _also_with_other_values(verdict, runs, second, passed)
    if engine.has_gradients and eager.options.backward and not verdict.decisive.failed:
        verdict = _also_without_autograd(verdict, runs.without_gradients(), conditions, passed)
    if not verdict.decisive.failed and eager.is_all_that_ran(products[0], conditions):
        caveats.append(_ONLY_EAGER)
    return replace(verdict, caveats=(*caveats, *verdict.caveats))


def _second_call(runs: FormRuns, conditions: Conditions) -> Conditions | None:
    second = replace(conditions, is_second=True)
    try:
        product = runs.eager.product(second)
    except Exception as error:
        if not is_theirs(error):
            raise
        return None
    first, other = runs.outputs([product.first or product, product])
    return second if is_finite(other) or not is_finite(first) else None


def _also_with_other_values(verdict: FormVerdict, runs: FormRuns, second: Conditions, passed: EagerPass) -> FormVerdict:
    """An engine may keep an input, a branch or a buffer from its conversion or from its first call."""
    golden, precision = runs.beside(second, runs.covered(passed.expected.golden)), passed.expected.precision
    if budget := runs.engine.form.budget:
        first, other = (runs.outputs(runs.products(each))[0] for each in (replace(second, is_second=False), second))
        judge = functools.partial(spent, precision=precision, budget=_SECOND_BUDGET * budget)
        found = runs.compare(second, golden, judge)
        if not found.failed and is_identical(other, with_values(golden, first)):  # then nor may the eager model move
            eager = runs.of_eager(replace(second, is_second=False))
            found = replace(found, by_rank=[spent(eager, golden, precision, _UNMOVED_BUDGET * budget)])
    else:
        found = runs.compare(second, golden, functools.partial(failures, precision=precision, check_dtypes=False))
        if found.failed and passed.deep is not False:
            found = replace(found, tie=_tie_in_a_second_call(runs, found, precision))
        if not found.failed and "operators" in verdict.checks:
            found = _by_rounding(runs, found)[0]
    return replace(verdict, decisive=found) if found.failed else replace(verdict, tie=verdict.tie or found.tie)


def _tie_in_a_second_call(runs: FormRuns, failed: Comparison, precision: Precision) -> str | None:
    """At 16 bits a tie can move a result as far as a kept input does, so a float32 copy has to pass."""
    if runs.eager.unit(failed.conditions) is None:
        return shown_tie(runs, failed, precision)
    if (place := tied_decision(runs, failed, precision)) is None:
        return None
    wide = replace(runs.eager.in_float32, is_second=True)
    judge = functools.partial(failures, precision=precision, check_dtypes=False)
    return None if runs.compare(wide, runs.beside(wide, failed.golden), judge).failed else place


def _also_without_autograd(
    verdict: FormVerdict, runs: FormRuns, conditions: Conditions, passed: EagerPass
) -> FormVerdict:
    """Engines take other paths under `no_grad`. So may the eager model, and then a form may follow either of them."""
    conditions, precision = replace(conditions, no_grad=True), passed.expected.precision
    golden = runs.covered(passed.expected.golden)
    try:
        own = runs.beside(conditions, golden)
    except RuntimeError as error:
        if "require grad" not in str(error):
            raise
        return verdict  # the model needs autograd itself
    found = _exactly(runs, conditions, own if runs.eager.draws else golden, passed)
    if found.decisive.failed and found.decisive.conditions == conditions and not runs.eager.draws:
        judge = functools.partial(failures, precision=precision, check_dtypes=False)
        if judge(runs.of_eager(conditions), golden):
            found = _exactly(runs, conditions, own, passed)
    return found if found.decisive.failed else verdict


def _exactly(runs: FormRuns, conditions: Conditions, golden: Golden, passed: EagerPass) -> FormVerdict:
    """The output check. Where that is blunt, or may fail by rounding alone, the deep checks too."""
    eager, precision = runs.eager, passed.expected.precision
    is_coarse = eager.unit(conditions) is not None or eager.yields
    same_dtypes = (
        conditions.dtype is None and not (eager.is_elsewhere and conditions.flags.autocast) and not eager.yields
    )
    judge = functools.partial(failures, precision=precision, check_dtypes=same_dtypes)
    real = runs.compare(conditions, golden, judge)
    if real.failed and passed.tie and not runs.compare(conditions, runs.beside(conditions, golden), judge).failed:
        real = replace(real, tie=passed.tie)
    sees = Expectation(golden, precision).least_seen(real.ranks[0], None)
    if real.failed and not is_coarse and passed.deep is not False:
        real = replace(real, tie=shown_tie(runs, real, precision))
    is_needed = is_coarse if real.failed else passed.deep or sees > BLUNT or eager.yields
    if passed.deep is False or not is_needed:
        return FormVerdict(real, ("output",), sees, tie=real.tie)
    try:
        sharp = in_float64(runs, passed.expected) if eager.yields else _in_float32(runs, conditions, passed.expected)
    except Exception as error:  # the model or the form does not run with more bits
        return FormVerdict(real, ("output",), sees, brief(error), tie=real.tie)
    if sharp.failed and not eager.yields:
        sharp = replace(sharp, tie=shown_tie(runs, sharp, "fp32"))
    if sharp.failed:
        return FormVerdict(sharp, ("output", "reference"), sees)
    slack = FLOAT32_SLACK if eager.yields else 1.0
    sharply = Expectation(golden.with_reference(sharp.golden), precision).least_seen(real.ranks[0], slack)
    if eager.yields:
        seen = sharply if eager.unit(conditions) is None else LEAST_GRADIENT_SHARE
        found = _without_drift(runs, real, sharp.conditions)
        return FormVerdict(found, ("output", "reference", "operators"), seen, is_coarse=seen > sharply)
    if real.failed and not _has_the_same_result(runs, real):  # the float32 copy is the experiment
        real = replace(real, tie=tied_decision(runs, real, precision))
    if real.failed or not is_coarse or precision == "tf32":
        return FormVerdict(real, ("output", "reference"), sharply, tie=real.tie or sharp.tie)
    found, least = _by_rounding(runs, real)
    seen = float(f"{max(sharply, min(sees, least)):.2g}")
    return FormVerdict(
        found, ("output", "reference", "operators"), seen, is_coarse=seen > sharply, tie=real.tie or sharp.tie
    )


def _has_the_same_result(runs: FormRuns, real: Comparison) -> bool:
    """Whether the forward pass gives the eager model's very bits, and so has taken the same decisions."""
    eager = runs.without_gradients().covered(runs.beside(real.conditions, real.golden))
    results = (Outputs(each.layout, {o.path: o for o in each if not o.is_beside}) for each in real.ranks)
    return all(is_identical(each, eager) for each in results)


def _in_float32(runs: FormRuns, conditions: Conditions, expected: Expectation) -> Comparison:
    target = runs.eager.sharp(expected.reference, gradients=runs.has_gradients)
    return runs.compare(replace(runs.eager.in_float32, no_grad=conditions.no_grad), target, _sharply)


def _sharply(outputs: Outputs, golden: Golden) -> list[Difference]:
    """The form itself ran in float32, which a difference of the reference check would deny."""
    return [msgspec.structs.replace(each, check="output") for each in reference_failures(outputs, golden)]


def _by_rounding(runs: FormRuns, real: Comparison) -> tuple[Comparison, float]:
    """With the first output that rounds worse than the eager model's, and the smallest change that would."""
    eager, conditions = runs.eager, real.conditions
    may_tip = bool(real.tie) or eager.can_tip(replace(conditions, is_second=False, no_grad=False))
    may_tip = may_tip and not _has_the_same_result(runs, real)  # no engine replays decisions
    wide = replace(eager.in_float32, no_grad=conditions.no_grad, is_second=conditions.is_second)
    trusted, exact = (as_recorded(runs.of_eager(each), real.golden) for each in (conditions, wide))
    unit, by_rank, least = eager.unit(conditions) or 0, [], 0.0
    for outputs in real.ranks:
        fault, seen = worse_rounding(
            as_recorded(outputs, real.golden), trusted, exact, floor_of(unit).rms, unit, may_tip=may_tip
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
    return replace(real, by_rank=early if any(early) else off_course(runs, real, exact))


def _may_be_drift(difference: Difference, outputs: Outputs) -> bool:
    output = outputs.by_path.get(difference.path)
    is_finite = output is None or output.comparator.is_finite(output.fields)
    return is_finite and may_be_drift([difference]) and (difference.site.step or 0) >= COMPARED_STEPS
