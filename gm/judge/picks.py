"""The same picks from scores of another kind, as when a distance becomes its square.

Nothing in the result speaks of these scores, so a refactor is free to change them. It is told from a fault by the size
of the change, since a large one that tips no pick has kept their order, and by the modules, which must be as they were.
"""

from __future__ import annotations

import math

import torch

from gm.compare.alignment import apart
from gm.compare.comparators.base import tensors_of
from gm.compare.outputs import Outputs, stored_outputs
from gm.compare.recorded import restricted
from gm.judge.steps import first_over
from gm.run.float64 import Float64
from gm.run.trace.calls import Trace
from gm.run.trace.drift import drifts
from gm.run.trace.prints import StepOutputs
from gm.schema import Golden

_OTHER_KIND = 0.25  # of their size. So much noise would tip about one pick in seven of two, and far more among many


def without_rewritten_picks(float64: Float64, reference: Golden, slack: float) -> Golden | None:
    """The reference without its picks, if those are now made by other scores and no module has changed."""
    outputs = float64.run().outputs
    if not _are_of_another_kind(outputs, reference) or not _has_the_same_modules(float64, reference, slack):
        return None
    return restricted(outputs, reference, lambda _, site: site.role != "picks")[1]


def _are_of_another_kind(outputs: Outputs, reference: Golden) -> bool:
    stored = stored_outputs(restricted(outputs, reference, lambda _, site: site.role == "picks")[1])
    now, before = ([each for each in side if each.site.role == "picks"] for side in (outputs, stored))
    if [(each.path, each.fields["lengths"]) for each in now] != [(e.path, e.fields["lengths"]) for e in before]:
        return True
    return apart(*(torch.cat([tensors_of(each.fields)[""] for each in side]) for side in (now, before))) > _OTHER_KIND


def _has_the_same_modules(float64: Float64, reference: Golden, slack: float) -> bool:
    """Each has to be found again, and there has to be one."""
    outputs, stored = float64.run().outputs, Trace.stored_in(reference)
    if stored is None or (isinstance(outputs, StepOutputs) and first_over(outputs, reference, slack, math.inf)[1]):
        return False
    found = drifts(float64.trace(backward=any(each.is_backward for each in stored.events)), stored, rounds_itself=False)
    exits = {at for at, event in enumerate(stored.events) if event.is_exit and not event.is_backward}
    return bool(exits) and exits <= {each.stored for each in found.values() if each.ratio <= slack}
