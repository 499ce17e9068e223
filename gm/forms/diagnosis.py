"""Why a form differs from the eager model."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import msgspec

from gm.compare.outputs import Outputs
from gm.compare.recorded import as_recorded
from gm.forms.comparison import Comparison, FormRuns
from gm.forms.localise.gradients import first_gradient
from gm.forms.localise.modules import Located, locate
from gm.forms.localise.values import by_value
from gm.forms.source import Conditions
from gm.names import output_name
from gm.result import Diagnosis, Difference


def diagnose_form(runs: FormRuns, found: Comparison, eager: Outputs, *, runs_again: bool) -> Diagnosis:
    """`eager` are the eager model's outputs. Without `runs_again` only what the outputs show is said."""
    failing = [each for own in found.by_rank for each in own if each.failed and found.failed]
    first = min(failing, key=lambda each: each.site.order, default=None)  # each phase's come in their order
    step, phase = (first.site.step or 0, first.site.phase) if first and runs.eager.is_run else (None, None)
    reshaped = [each for each in failing if each.kind == "structure"]
    recorded = {record.path for record in found.golden.record.outputs}
    if returned := [each for each in reshaped if each.site.role != "gradient"]:
        located = _in_the_structure(returned)
    elif new := [each for each in reshaped if each.path not in recorded]:
        located = _with_other_parameters(new[0].site.name)
    elif lost := [each for each in reshaped if each.path not in as_recorded(found.ranks[0], found.golden).by_path]:
        located = _without_gradient(runs, lost)
    elif first and (step or first.site.phase != "forward"):
        located = _in_a_step(runs, first) if runs.eager.is_run else _in_a_gradient(runs, found, failing, eager)
        if runs_again and not step and first.site.phase == "backward":
            located = _by_value(runs, found.conditions, located, is_open=True)
    else:
        located = in_modules(runs, found.conditions) if runs_again else Located(None, "")
        if runs_again and failing:
            is_open = located.module not in runs.eager.modules  # only the outermost was tapped, if any
            located = _by_value(runs, found.conditions, located, is_open=is_open)
    if not failing:
        budget = runs.engine.form.budget
        words = f"its budget. {located.words}" if budget else f"its limit. {located.words * (not located.layers)}"
        return Diagnosis(cause=None, summary=f"Every output is within {words}".strip(), layers=located.layers)
    ranks = located.ranks or found.odd_ranks
    sentences = [_opening(runs, found.conditions), located.words, _about_ranks(ranks, len(found.ranks))]
    return msgspec.structs.replace(
        located.by_value or Diagnosis(cause="form", summary=""),
        cause="form",
        where=located.where,
        summary=" ".join(filter(None, sentences)),
        layers=located.layers,
        module=located.module,
        module_class=next(
            (layer.type for layer in located.layers if layer.module == located.module),
            located.by_value and located.by_value.module_class,
        ),
        ranks=ranks,
        step=step,
        phase=phase,
    )


def in_modules(runs: FormRuns, conditions: Conditions) -> Located:
    with runs.eager.runner(conditions, gradients=False) as runner:
        return locate(runs.engine, runs.execute, conditions, runner, runs.eager.unit(conditions))


def _by_value(runs: FormRuns, conditions: Conditions, located: Located, *, is_open: bool) -> Located:
    """Unless the place `is_open`, this only adds the lines within it."""
    found = by_value(runs, conditions)
    if found is None or not (is_open or f"{found.module}.".startswith(f"{located.module}.")):
        return located
    if not is_open:
        return dataclasses.replace(located, by_value=found)
    what = (
        "The outputs agree, and the backward pass first differs in"
        if found.phase == "backward"
        else "The first module that differs is"
    )
    return Located(found.where, f"{what} {found.where} ({found.module_class}).", module=found.module, by_value=found)


def _in_the_structure(found: Sequence[Difference]) -> Located:
    """No values were compared, so no module is to blame."""
    what = ", and ".join(f"{output_name(each.path)} {each.detail}" for each in found[:2])
    advice = "Let the callable that `convert` returns give the eager model's nesting, names, shapes and dtypes."
    return Located(output_name(found[0].path), f"Its result has another structure: {what}. {advice}")


def _with_other_parameters(name: str) -> Located:
    words = f"It trains {name}, which is no parameter of the eager model, nor a part or a join of some."
    return Located(name, f"{words} Check this form in a case without `backward=True`.")


def _without_gradient(runs: FormRuns, lost: Sequence[Difference]) -> Located:
    name = lost[0].site.name
    words = f"It gives no gradient for {name}{f' and {len(lost) - 1} more' * (len(lost) > 1)}."
    return _at_parameter(runs, name, f"{words} Look for a tensor that the conversion freezes, detaches or folds away.")


def _in_a_gradient(runs: FormRuns, found: Comparison, failing: Sequence[Difference], eager: Outputs) -> Located:
    worst = next(outputs for outputs, own in zip(found.ranks, found.by_rank, strict=True) if own)
    return _at_parameter(
        runs,
        *first_gradient(
            failing,
            as_recorded(worst, found.golden),
            as_recorded(eager, found.golden),
            runs.eager.owners,
            len(found.ranks),
        ),
    )


def _in_a_step(runs: FormRuns, first: Difference) -> Located:
    site = first.site
    if site.phase == "forward":
        words = f"{output_name(first.path)} is the first to differ, and gm looks into modules only in step 0."
        return Located(output_name(first.path), words)
    what = f"the gradient of {site.name} differs" if site.phase == "backward" else f"{site.name} is updated otherwise"
    return _at_parameter(runs, site.name, f"In step {site.step}, {what}.")


def _at_parameter(runs: FormRuns, name: str, words: str) -> Located:
    return Located(name, words, module=runs.eager.owners.get(name) or None)


def _opening(runs: FormRuns, conditions: Conditions) -> str:
    if conditions.is_second:
        return (
            "The form passes on the inputs that it was converted with, and not in a second call with other values. "
            "Look for an input, a branch or a buffer that it keeps."
        )
    if budget := runs.engine.form.budget:
        return f"The eager model passes, and this form is over its budget of {100 * budget:g}%."
    copy = f", converted from a {str(conditions.dtype).removeprefix('torch.')} copy," * (conditions.dtype is not None)
    return f"The eager model passes, and this form{copy} does not{' under torch.no_grad()' * conditions.no_grad}."


def _about_ranks(ranks: tuple[int, ...], count: int) -> str:
    if not ranks:
        return ""
    named = f"rank {ranks[0]} is" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))} are"
    return f"The ranks differ among themselves: of {count}, {named} off."
