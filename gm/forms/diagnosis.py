"""Why a form differs from the eager model."""

from __future__ import annotations

from collections.abc import Sequence

from gm.compare.outputs import Outputs
from gm.forms.comparison import Comparison, FormRuns
from gm.forms.localise.gradients import first_gradient
from gm.forms.localise.modules import Located, locate
from gm.forms.source import Recipe
from gm.forms.steps.verdict import first_of, moment_of
from gm.names import output_name
from gm.result import Diagnosis, Difference


def diagnose_form(runs: FormRuns, found: Comparison, eager: Outputs, *, runs_again: bool) -> Diagnosis:
    """`eager` are the eager model's outputs. Without `runs_again` only what the outputs show is said."""
    failing = [each for own in found.by_rank for each in own if each.failed and found.failed]
    step, phase = moment_of(first_of(failing)) if failing and runs.eager.yields else (None, None)
    gradients = {output.path for outputs in (eager, *found.ranks) for output in outputs if output.gradient}
    reshaped = [each for each in failing if each.kind == "structure"]
    if returned := [each for each in reshaped if each.path not in gradients]:
        located = _in_the_structure(returned)
    elif lost := [each.path for each in reshaped if each.path not in found.ranks[0].by_path]:
        located = _without_gradient(lost, runs.products(found.recipe)[0].renamed)
    elif step or phase not in (None, "forward"):
        located = _in_a_step(first_of(failing))
    elif failing and all(each.path in gradients for each in failing):
        worst = next(outputs for outputs, own in zip(found.ranks, found.by_rank, strict=True) if own)
        located = _at_parameter(*first_gradient(failing, worst, eager, len(found.ranks)))
    else:
        located = _in_modules(runs, found.recipe) if runs_again else Located(None, "")
    if not failing:
        budget = runs.engine.form.budget
        words = f"its budget. {located.words}" if budget else f"its limit. {located.words * (not located.layers)}"
        return Diagnosis(cause=None, summary=f"Every output is within {words}".strip(), layers=located.layers)
    ranks = located.ranks or found.odd_ranks
    sentences = [_opening(runs, found.recipe), located.words, _about_ranks(ranks, len(found.ranks))]
    return Diagnosis(
        cause="form",
        where=located.where,
        summary=" ".join(filter(None, sentences)),
        layers=located.layers,
        module=located.module,
        module_class=next((layer.type for layer in located.layers if layer.module == located.module), None),
        ranks=ranks,
        step=step,
        phase=phase,
    )


def _in_modules(runs: FormRuns, recipe: Recipe) -> Located:
    with runs.eager.runner(recipe, gradients=False) as runner:
        return locate(runs.engine, runs.execute, recipe, runner, runs.eager.unit(recipe))


def _in_the_structure(found: Sequence[Difference]) -> Located:
    """No values were compared, so no module is to blame."""
    what = ", and ".join(f"{output_name(each.path)} {each.detail}" for each in found[:2])
    advice = "Let the callable that `convert` returns give the eager model's nesting, names, shapes and dtypes."
    return Located(output_name(found[0].path), f"Its result has another structure: {what}. {advice}")


def _without_gradient(paths: Sequence[str], renamed: Sequence[str]) -> Located:
    name = paths[0].removeprefix("grad.")
    words = f"It gives no gradient for {name}{f' and {len(paths) - 1} more' * (len(paths) > 1)}."
    if not renamed:
        return _at_parameter(name, f"{words} Look for a tensor that the conversion freezes, detaches or folds away.")
    advice = "Keep the names, with any prefix, or check this form in a case without `backward=True`."
    return _at_parameter(name, f"{words} gm matches parameters by name, and the form has {renamed[0]}. {advice}")


def _in_a_step(first: Difference) -> Located:
    step, phase = moment_of(first)
    if phase == "forward":
        words = f"{output_name(first.path)} is the first to differ, and gm looks into modules only in step 0."
        return Located(output_name(first.path), words)
    name = first.path.split(".", 2)[2]
    what = f"the gradient of {name} differs" if phase == "backward" else f"{name} is updated otherwise"
    return _at_parameter(name, f"In step {step}, {what}.")


def _at_parameter(name: str, words: str) -> Located:
    return Located(name, words, module=None if name.startswith("input.") else name.rpartition(".")[0] or None)


def _opening(runs: FormRuns, recipe: Recipe) -> str:
    if budget := runs.engine.form.budget:
        return f"The eager model passes, and this form is over its budget of {100 * budget:g}%."
    copy = f", converted from a {str(recipe.dtype).removeprefix('torch.')} copy," * (recipe.dtype is not None)
    return f"The eager model passes, and this form{copy} does not{' under torch.no_grad()' * recipe.no_grad}."


def _about_ranks(ranks: tuple[int, ...], count: int) -> str:
    if not ranks:
        return ""
    named = f"rank {ranks[0]} is" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))} are"
    return f"The ranks differ among themselves: of {count}, {named} off."
