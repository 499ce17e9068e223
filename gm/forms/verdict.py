"""The checks of one form of a model whose eager run has passed.

output     the form as it is, on the case's inputs and then on other values
reference  a copy with more bits: float32 for a pass, and float64 for a run
operators  its own rounding, beside that of the eager model
"""

from __future__ import annotations

import functools
from dataclasses import replace

from gm.compare.differences import failures, is_identical, metrics_of
from gm.compare.discrete import are_all_discrete
from gm.compare.kernel import clipped
from gm.compare.outputs import stored_outputs
from gm.compare.recorded import with_values
from gm.environment.flags import Flags
from gm.forms.budget import doubts, spent, spent_by_gradients
from gm.forms.comparison import Comparison, EagerPass, FormRuns, FormVerdict
from gm.forms.deep import by_rounding, check_exactly
from gm.forms.diagnosis import in_modules
from gm.forms.source import Conditions
from gm.forms.ties import shown_tie, tied_decision
from gm.key import Precision
from gm.measure.reference import is_finite
from gm.remedies import bluntness
from gm.result import BLUNT, UNBOUNDED, Difference
from gm.run.blame import is_theirs
from gm.run.other_values import left_as_they_are
from gm.run.runner import NEEDS_GRAD
from gm.schema import SUFFIXES

_SECOND_BUDGET = 2  # times the budget, which was set for the first inputs, as a quantiser's ranges may have been
_UNMOVED_BUDGET = 0.1  # of the budget: a change of that size moves some element by a step of its quantiser
_NO_GRADIENTS = "The form's output is outside of autograd, so its gradients were not checked."
_FOR_INFERENCE = "The form has weights that cannot be trained, so its gradients were not checked."
_ONLY_ONCE = "The other values that gm made for the inputs do not suit the model, so the form was called only once."
_KEPT = "gm has no other values for {}, so a form that keeps that from its conversion would pass."
_ONLY_EAGER = (
    "The form ran all of the eager model's Python code, and gave the very same result. Make sure that `convert` "
    "changes the model, and that the form does not fall back to it."
)


def judge_form(runs: FormRuns, passed: EagerPass) -> FormVerdict:
    engine, eager, precision = runs.engine, runs.eager, passed.expected.precision
    conditions = eager.in_float32 if engine.is_float32_only else Conditions(Flags.of(precision))
    conditions = replace(
        conditions, keeps_gradients=bool(eager.is_run and engine.form.budget) and engine.form.processes == 1
    )
    second = None if eager.is_run else _second_call(runs, conditions)  # a run calls its model in each step
    products = [each.first or each for each in runs.products(second or conditions)]
    caveats = [caveat for product in products for caveat in product.caveats]
    caveats += [_ONLY_ONCE] * (not second and not eager.is_run)
    if second and not engine.is_built_in and (kept := left_as_they_are(eager.inputs)):
        caveats.append(_KEPT.format(" and ".join(f"input.{path}" for path in kept)))
    if not engine.is_built_in and len(products) == 1 and products[0].gradients is None:
        runs.has_gradients = False
        caveats += [_FOR_INFERENCE if engine.form.budget else _NO_GRADIENTS] * eager.options.backward
    golden = runs.covered(passed.expected.golden)
    golden = runs.beside(conditions, golden) if eager.draws or eager.is_run else golden
    if budget := engine.form.budget:
        lossy = runs.compare(conditions, golden, functools.partial(spent, precision=precision, budget=budget))
        if conditions.keeps_gradients:
            own, theirs = products[0].gradients or {}, eager.product(conditions).gradients or {}
            lossy = replace(lossy, by_rank=[[*lossy.by_rank[0], *spent_by_gradients(own, theirs, budget)]])
        verdict = FormVerdict(lossy, ("output",), budget)
        if not lossy.failed:
            caveats += doubts(stored_outputs(golden, metrics_of(lossy.ranks[0])), lossy.differences, budget)
    else:
        verdict = check_exactly(runs, conditions, golden, passed)
    if second and not verdict.decisive.failed:
        verdict = _also_with_other_values(verdict, runs, second, passed)
    if not verdict.decisive.failed and not budget and are_all_discrete(verdict.decisive.ranks[0]):
        verdict = _also_by_its_modules(verdict, runs, passed)
    if engine.has_gradients and eager.options.backward and not budget and not verdict.decisive.failed:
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
            found = by_rounding(runs, found)[0]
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


def _also_by_its_modules(verdict: FormVerdict, runs: FormRuns, passed: EagerPass) -> FormVerdict:
    """Labels and tokens stay as they are under a small fault. A user's own form may compute otherwise inside."""
    eager = runs.eager
    can_tap = runs.engine.is_built_in and passed.deep is not False and not (eager.draws or eager.is_run)
    layers = in_modules(runs, eager.in_float32).layers if can_tap else ()
    if not layers:
        return replace(verdict, caveats=(*verdict.caveats, bluntness(UNBOUNDED, "chosen", "the form")))
    if (worst := max(layer.drift for layer in layers)) <= BLUNT:
        return replace(verdict, sees=max(verdict.sees, BLUNT))
    detail = f"come from a module that is off by up to {worst:.2g} of its size"
    found = Difference(
        path=SUFFIXES["scores"], kind="distance", ratio=clipped(worst / BLUNT), detail=detail, limit=BLUNT
    )
    ranks = len(verdict.decisive.ranks)
    return replace(
        verdict, decisive=replace(verdict.decisive, conditions=eager.in_float32, by_rank=[[found]] * ranks, tie=None)
    )


def _also_without_autograd(
    verdict: FormVerdict, runs: FormRuns, conditions: Conditions, passed: EagerPass
) -> FormVerdict:
    """Engines take other paths under `no_grad`. So may the eager model, and then a form may follow either of them."""
    conditions, precision = replace(conditions, no_grad=True), passed.expected.precision
    golden = runs.covered(passed.expected.golden)
    try:
        own = runs.beside(conditions, golden)
    except RuntimeError as error:
        if NEEDS_GRAD not in str(error):
            raise
        return verdict  # the model needs autograd itself
    found = check_exactly(runs, conditions, own if runs.eager.draws else golden, passed)
    if found.decisive.failed and found.decisive.conditions == conditions and not runs.eager.draws:
        judge = functools.partial(failures, precision=precision, check_dtypes=False)
        if judge(runs.of_eager(conditions), golden):
            found = check_exactly(runs, conditions, own, passed)
    return found if found.decisive.failed else verdict
