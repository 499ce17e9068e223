"""Where a result in float64 first leaves a reference. A pass is a run of one step, which has no updates."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import msgspec

from gm.compare.comparators.base import tensors_of
from gm.compare.differences import failures, metrics_of
from gm.compare.outputs import Outputs, stored_outputs
from gm.compare.recorded import restricted
from gm.judge.steps import as_summed, first_over, stored_prints
from gm.result import Difference
from gm.run.nudge import LAST_BIT
from gm.run.trace.prints import Prints, StepOutputs
from gm.schema import Golden, Site

FLOAT32_SLACK = 4.0  # a long sum in float32 is off by about this many times what the last bits of its terms explain


@dataclass(frozen=True)
class Departure:
    differences: list[Difference]  # of the first step that fails, and of the first whose result does
    step: int = 0  # the first that fails
    start: Site | None = None  # in a run. It may be earlier, in a module whose output alone fails nothing
    prints: Prints | None = None  # of that run, in which ties may have been tipped back


def departure(outputs: Outputs, reference: Golden, slack: float = 1.0, count: float = math.inf) -> Departure | None:
    """Within the first `count` steps. Those in which last bits decide the whole run are left out."""
    steps = reference.record.steps
    if steps is None or not isinstance(outputs, StepOutputs):
        found = reference_failures(outputs, reference, slack)
        return Departure(found) if found else None

    def step_of(site: Site) -> int:
        return steps.count - 1 if site.step is None else site.step

    count = min(count, steps.lost_at or math.inf)
    outputs, unlike = as_summed(outputs, reference), outputs.unlike(steps)
    own, stored = restricted(outputs, reference, lambda path, site: step_of(site) < count and path not in unlike)
    yielded = reference_failures(own, stored, slack)
    first = min((step_of(each.site) for each in yielded), default=math.inf)
    inner, start = first_over(outputs, reference, slack, min(count, first + 1))
    found = sorted([*inner, *(each for each in yielded if step_of(each.site) == first)], key=lambda d: step_of(d.site))
    if not found:
        return None
    step = step_of(found[0].site)
    if all(each.site.role == "evaluation" for each in found):  # and the training is as it was
        return Departure(found, step, found[0].site, outputs.prints)
    is_of_gradients = start and start.role == "gradient" and not outputs.prints.is_split_otherwise(steps)
    if start and is_of_gradients and (loss := next((d for d in found if _is_loss(d, outputs, start)), None)):
        return Departure([loss, *(each for each in found if each is not loss)], step, loss.site, outputs.prints)
    return Departure(found, step, start or Site(step=step), outputs.prints)


def _is_loss(difference: Difference, outputs: StepOutputs, site: Site) -> bool:
    """Whether it is of a number that was differentiated for the gradient at this site."""
    output = outputs.by_path.get(difference.path)
    value = tensors_of(output.fields).get("") if output and output.site.step == site.step else None
    if value is None or value.numel() != 1 or not value.is_floating_point():
        return False
    parts = [loss for *moment, loss in outputs.prints.losses if moment == [site.step, site.call]]
    wholes = (*parts, sum(parts), *(len(parts) * part for part in parts))
    return any(math.isclose(float(value), whole, rel_tol=LAST_BIT) for whole in wholes)


def reference_failures(outputs: Outputs, reference: Golden, slack: float = 1.0) -> list[Difference]:
    """Of the result alone. A user's tolerance can only widen this limit: one below it speaks of the real pass."""
    found = failures(outputs.without_tolerance(), reference, "fp32", check_dtypes=False)
    if found and any(output.tolerance for output in outputs):
        over = {difference.path for difference in failures(outputs, reference, "fp32", check_dtypes=False)}
        found = [difference for difference in found if difference.path in over]
    return [msgspec.structs.replace(each, check="reference") for each in found if each.ratio > slack]


def stored_departure(new: Golden, old: Golden, outputs: Outputs) -> Departure | None:
    """How two references disagree. `outputs` are the new one's real result, and bring the user's options."""
    tolerances = {output.path: output.tolerance for output in outputs}
    own = {o.path: replace(o, tolerance=tolerances.get(o.path)) for o in stored_outputs(new, metrics_of(outputs))}
    layout, count = new.record.layout, math.inf
    if new.record.held != old.record.held:
        count = min(held.start for held in (new.record.held, old.record.held) if held) + 1
    mine = StepOutputs(layout, own, stored_prints(new)) if new.record.steps else Outputs(layout, own)
    return departure(mine, old, FLOAT32_SLACK if new.record.unavailable or old.record.unavailable else 1.0, count)
