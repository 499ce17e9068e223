"""Placing a form's fault by its trace, which needs no shared names, and follows the backward pass too."""

from __future__ import annotations

from dataclasses import replace

from gm.diagnosis.localise import first_divergence
from gm.forms.comparison import FormRuns
from gm.forms.localise.modules import Located
from gm.forms.naming import views
from gm.forms.source import Conditions
from gm.run.nudge import LAST_BIT, Perturbation


def by_trace(runs: FormRuns, conditions: Conditions) -> Located | None:
    """None if the form calls no modules, or if its ranks each see a part of the values."""
    if runs.engine.form.processes > 1:
        return None
    traced, unit = replace(conditions, tapping="traced"), runs.eager.unit(conditions)
    try:
        now, then = runs.execute(traced)[0].trace, runs.eager.product(traced).trace
        moved = runs.eager.product(replace(traced, move=Perturbation(0, 2 * unit if unit else LAST_BIT))).trace
    except Exception:  # the form has failed already, and stays without a module
        return None
    assert now and then and moved
    found = first_divergence(now, then.with_noise([moved]), rounds_itself=unit is not None)
    if found.module is None or len(found.layers) < 2:
        return None
    own = {name: name for name in now.modules}
    eager = {mine: name for view in views(own, then.modules.keys() - {""}) for name, mine in view.items()}
    where = eager.get(found.module, found.module) or now.modules[found.module]
    what = (
        "The outputs agree, and the backward pass first differs in"
        if found.is_backward
        else "The first module that differs is"
    )
    return Located(where, f"{what} {where} ({now.modules[found.module]}).", tuple(found.layers), module=where)
