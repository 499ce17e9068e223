"""The verdict on one form of a model whose eager run has passed."""

from __future__ import annotations

import functools
from dataclasses import replace

import msgspec

from gm.compare.differences import failures, metrics_of
from gm.compare.expectation import Expectation
from gm.compare.outputs import Outputs, stored_outputs
from gm.deep.reference import reference_failures
from gm.environment.flags import Flags
from gm.forms.budget import doubts, spent
from gm.forms.comparison import FormRuns, FormVerdict, Standard
from gm.forms.source import Recipe
from gm.forms.steps.verdict import judge_run
from gm.forms.ties import shown_tie, tied_decision
from gm.result import BLUNT, Difference
from gm.run.blame import brief
from gm.schema import Golden

_NO_GRADIENTS = "The form's output is outside of autograd, so its gradients were not checked."
_ONLY_EAGER = (
    "The form ran all of the eager model's Python code, and gave the very same result. Make sure that `convert` "
    "changes the model, and that the form does not fall back to it."
)


def judge_form(runs: FormRuns, standard: Standard) -> FormVerdict:
    engine, eager, precision = runs.engine, runs.eager, standard.expected.precision
    recipe = eager.in_float32 if engine.is_float32_only else Recipe(Flags.of(precision))
    products = runs.products(recipe)
    caveats = [caveat for product in products for caveat in product.caveats]
    if not engine.is_built_in and len(products) == 1 and products[0].gradients is None:
        runs.has_gradients = False
        caveats += [_NO_GRADIENTS] * (eager.options.backward and not engine.form.budget)
    golden = runs.covered(standard.expected.golden)
    if eager.draws and not eager.yields:
        golden = runs.beside(recipe, golden)
    if budget := engine.form.budget:
        golden = runs.beside(recipe, golden) if eager.yields else golden
        lossy = runs.compare(recipe, golden, lambda outputs, _: spent(outputs, golden, precision, budget))
        verdict = FormVerdict(lossy, ("output",), budget)
        if not lossy.failed:
            caveats += doubts(stored_outputs(golden, metrics_of(lossy.ranks[0])), lossy.differences, budget)
    else:
        verdict = judge_run(runs, standard) if eager.yields else _exactly(runs, recipe, golden, standard)
    if engine.has_gradients and eager.options.backward and not verdict.decisive.failed:
        verdict = _also_without_autograd(verdict, runs.without_gradients(), recipe, standard)
    if not verdict.decisive.failed and eager.is_all_that_ran(products[0], recipe):
        caveats.append(_ONLY_EAGER)
    return replace(verdict, caveats=(*caveats, *verdict.caveats))


def _also_without_autograd(verdict: FormVerdict, runs: FormRuns, recipe: Recipe, standard: Standard) -> FormVerdict:
    """Engines take other paths under `no_grad`. So may the eager model, and then a form may follow either of them."""
    recipe, precision = replace(recipe, no_grad=True), standard.expected.precision
    golden = runs.covered(standard.expected.golden)
    try:
        own = runs.beside(recipe, golden)
    except RuntimeError as error:
        if "require grad" not in str(error):
            raise
        return verdict  # the model needs autograd itself
    found = _exactly(runs, recipe, own if runs.eager.draws else golden, standard)
    if found.decisive.failed and found.decisive.recipe == recipe and not runs.eager.draws:
        judge = functools.partial(failures, precision=precision, check_dtypes=False)
        if judge(runs.outputs([runs.eager.product(recipe)])[0], golden):
            found = _exactly(runs, recipe, own, standard)
    return found if found.decisive.failed else verdict


def _exactly(runs: FormRuns, recipe: Recipe, golden: Golden, standard: Standard) -> FormVerdict:
    """The output check, and where that is blunt or a 16-bit run fails it, the check of a float32 copy."""
    eager, precision = runs.eager, standard.expected.precision
    is_coarse = eager.unit(recipe) is not None
    same_dtypes = recipe.dtype is None and not (eager.is_elsewhere and recipe.flags.autocast)
    judge = functools.partial(failures, precision=precision, check_dtypes=same_dtypes)
    real = runs.compare(recipe, golden, judge)
    if real.failed and standard.tie and not runs.compare(recipe, runs.beside(recipe, golden), judge).failed:
        real = replace(real, tie=standard.tie)
    sees = Expectation(golden, precision).least_seen(real.ranks[0], None)
    if real.failed and not is_coarse and standard.deep is not False:
        real = replace(real, tie=shown_tie(runs, real, precision))
    is_needed = is_coarse if real.failed else standard.deep or sees > BLUNT
    if standard.deep is False or not is_needed:
        return FormVerdict(real, ("output",), sees, tie=real.tie)
    try:
        target = eager.sharp(standard.expected.reference, gradients=runs.has_gradients)
        sharp = runs.compare(replace(eager.in_float32, no_grad=recipe.no_grad), target, _sharply)
    except Exception as error:  # the model or the form does not run in float32
        return FormVerdict(real, ("output",), sees, gap=brief(error), tie=real.tie)
    if sharp.failed:
        sharp = replace(sharp, tie=shown_tie(runs, sharp, "fp32"))
    if real.failed and not sharp.failed:  # the float32 copy is the experiment
        real = replace(real, tie=tied_decision(runs, real, precision))
    sees = Expectation(golden.with_reference(target), precision).least_seen(real.ranks[0], 1.0)
    return FormVerdict(sharp if sharp.failed else real, ("output", "reference"), sees, tie=real.tie or sharp.tie)


def _sharply(outputs: Outputs, golden: Golden) -> list[Difference]:
    """The form itself ran in float32, which a difference of the reference check would deny."""
    return [msgspec.structs.replace(each, check="output") for each in reference_failures(outputs, golden)]
