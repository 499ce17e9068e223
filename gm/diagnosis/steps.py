"""What differs first in a run, in a user's terms."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gm.diagnosis.investigation import Explanation, Investigation
from gm.judge.departure import Departure
from gm.judge.steps import other_clues, other_settings
from gm.names import output_name
from gm.run.trace.prints import BATCH, ROWS, STATE, USED_GRADIENT, WEIGHTS, Prints
from gm.schema import First, Site, Steps


def first_in_a_run(
    investigation: Investigation, found: Departure, site: Site, traced: Callable[[], str | None]
) -> Explanation:
    """`traced` gives the first module whose forward or backward pass differs in step 0."""
    reference, deep = investigation.expected.reference, investigation.deep
    assert reference and reference.record.steps and deep and found.prints
    then, prints = reference.record.steps, found.prints
    clues = other_clues(prints, reference, deep.slack, site.step or 0)
    if site.phase == "update":
        own = _in_the_update(investigation, site, clues, prints, then)
    else:
        own = _in_the_passes(investigation, found, site, prints.is_split_otherwise(then), traced)
        own = own if site.role == "evaluation" else _before_the_passes(own, site, clues, prints, then)
    moment = f"The run agrees up to step {site.step}, where" if site.step else "In step 0,"
    return replace(own, summary=f"{moment} {own.summary}")


def _before_the_passes(own: Explanation, site: Site, clues: set[str], prints: Prints, then: Steps) -> Explanation:
    """The weights or the batch, if one of them differs already. Other parts of a batch may be padded otherwise."""
    has_other_batch = BATCH in clues and not (ROWS in clues and prints.is_split_otherwise(then))
    if WEIGHTS in clues and prints.sizes.keys() == set(then.tensors):
        why = "Look at how they are restored." if site.step else "Look at how they are initialised or loaded."
        first: First = "weights"
        what = f"the weights differ before the forward pass{', and so does the batch' * has_other_batch}. {why}"
    elif has_other_batch:
        first, what = "batch", "the batch differs. Look at the data, its order and its sampler."
    else:
        return own
    is_placed = site.role in ("input", "output")
    return replace(own, summary=what, first=first, phase="forward", where=own.where if is_placed else first)


def _in_the_passes(
    investigation: Investigation, found: Departure, site: Site, is_split: bool, traced: Callable[[], str | None]
) -> Explanation:
    parts, name, path = investigation.runner.parts, site.name, found.differences[0].path
    if site.role == "evaluation":
        when = "before it" if path[0].isdecimal() else "after it"
        what = f"the evaluation {when} differs, from the same weights. Look at its data, and for a missing `eval()`."
        return Explanation("model", path, what, first="evaluation")
    if site.role in ("result", "loss"):
        what = f"{output_name(path)} differs first, although no module's output does."
        return Explanation("model", path, what, first="loss" if site.role == "loss" else "output")
    if site.role == "input":
        module = parts.label(site.module)
        what = f"the input of {module} differs, by the code before that call."
        return Explanation("model", module, what, module, first="output")
    if site.role == "gradient" and is_split:
        what = f"the gradient of {name} differs, with the batch in other parts. Each part may be averaged by itself"
        what += ", as over its own tokens, or may not be divided as the others are."
        return Explanation("model", name, what, investigation.owner_of(name), first="gradient")
    module = traced() if site.step == 0 and not site.call else None
    if site.role == "output":
        module = module or parts.label(site.module)
        return Explanation("model", module, f"the first module that differs is {module}.", module, first="output")
    if module and module != parts.label("" if "" in parts.roots else None):
        what = f"the backward pass first differs in {module}, and so does the gradient of {name}."
        return Explanation("model", module, what, module, first="gradient")
    what = f"the gradient of {name} differs, although no module's output does."
    return Explanation("model", name, what, investigation.owner_of(name), first="gradient")


def _in_the_update(
    investigation: Investigation, site: Site, clues: set[str], prints: Prints, then: Steps
) -> Explanation:
    """All that the optimizer starts from and that differs, since a resume may lose several things."""
    step, found = site.step or 0, list[tuple[First, str]]()
    if prints.apart_at == step:
        found.append(("gradient", "the ranks' optimizers get different gradients, so an all-reduce is missing"))
    elif USED_GRADIENT in clues:
        found.append(("gradient", "the gradient differs once it reaches the optimizer, as by clipping or scaling"))
    for name, values in other_settings(prints.settings, then.settings, step).items():
        now, before = map(_listed, values)
        if name == "lr":
            found.append(("learning rate", f"the learning rate is {now} in place of {before}"))
        else:
            found.append(("setting", f"the optimizer's {name} is {now} in place of {before}"))
    if state := sorted(name.removeprefix(STATE) for name in clues if name.startswith(STATE)):
        found.append(("state", f"the optimizer's state differs ({', '.join(state)})"))
    module = investigation.owner_of(site.name)
    if not found:
        what = f"{site.name} is updated otherwise, from the same outputs and gradients."
        if not any(column.kind == "gradient" and column.name == site.name for column in prints.columns):
            what += " It has no gradient: look at the average that it is part of, or for a missing `eval()`."
        return Explanation("model", site.name, what, module, first="weights")
    what = (
        "; ".join(words for _, words in found)
        + "."
        + f" So {site.name} is updated otherwise." * (site.role == "update")
    )
    return Explanation("model", site.name, what, module, first=found[0][0])


def _listed(values: tuple[float, ...]) -> str:
    return " and ".join(f"{value:.7g}" for value in values) or "none"
