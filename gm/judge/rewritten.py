"""Telling a refactor of the code around a decision from a fault, when the result is the same and its scores are not.

Three changes are excused. The same rows of scores may come in another order. Other scores may rank the classes as
before, and picks may be gone, if every module is as it was.
"""

from __future__ import annotations

import math

from gm.compare.comparators.folded import are_rearranged, are_rescaled
from gm.compare.outputs import stored_outputs
from gm.compare.recorded import restricted
from gm.judge.steps import first_over
from gm.run.float64 import Float64
from gm.run.trace.calls import Trace
from gm.run.trace.drift import drifts
from gm.run.trace.prints import StepOutputs
from gm.schema import SCORES, Golden


def rewritten_scores(float64: Float64, reference: Golden, slack: float) -> set[str]:
    """The paths of those that are excused."""
    outputs, rearranged, others = float64.run().outputs, set(), set()
    for before in stored_outputs(restricted(outputs, reference, lambda _, site: site.role in SCORES)[1]):
        now = outputs.by_path.get(before.path)
        if now and are_rearranged(now.fields, before.fields):
            rearranged.add(before.path)
        elif are_rescaled(now.fields, before.fields) if now else before.site.role == "picks":
            others.add(before.path)
    return rearranged | (others if others and _has_the_same_modules(float64, reference, slack) else set())


def _has_the_same_modules(float64: Float64, reference: Golden, slack: float) -> bool:
    """Each has to be found again, and there has to be one."""
    outputs, stored = float64.run().outputs, Trace.stored_in(reference)
    if stored is None or (isinstance(outputs, StepOutputs) and first_over(outputs, reference, slack, math.inf)[1]):
        return False
    found = drifts(float64.trace(backward=any(each.is_backward for each in stored.events)), stored, rounds_itself=False)
    exits = {at for at, event in enumerate(stored.events) if event.is_exit and not event.is_backward}
    return bool(exits) and exits <= {each.stored for each in found.values() if each.ratio <= slack}
