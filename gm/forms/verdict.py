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
from gm.run.float64 import brief
from gm.schema import Golden

_NO_GRADIENTS = "The form's output is outside of autograd, so its gradients were not checked."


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
    return replace(verdict, caveats=(*caveats, *verdict.caveats))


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
        sharp = runs.compare(eager.in_float32, target, _sharply)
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
