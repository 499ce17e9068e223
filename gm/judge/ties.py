"""Ties: decisions that rounding alone tips the other way.

In a run, weights that differ from the golden's in their last bit can flip a ReLU or a max-pool. The run is then
repeated with slightly moved weights until the decision falls as it did in the golden, and the later steps are judged by
that run. A module that decides by values 8 times as rough as at recording has no tie.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gm.compare.alignment import NEAR
from gm.compare.differences import failures
from gm.compare.outputs import Outputs
from gm.environment.detect import CPU
from gm.judge.departure import Departure, departure
from gm.judge.steps import other_settings
from gm.key import Precision
from gm.result import Difference
from gm.run.blame import Unavailable
from gm.run.decisions import Decisions, Replay, Taken
from gm.run.float64 import Float64
from gm.run.nudge import LAST_BIT, Nudge
from gm.run.runner import Pass
from gm.run.steps.progress import FirstSteps
from gm.run.trace.calls import Trace
from gm.run.trace.drift import drifts
from gm.schema import Golden

SEARCH_BITS = 16  # a decision that so many last bits do not tip is no tie
_TRIES = 12  # a last bit tips a tied decision back a third of the time or more, so 99 of 100 are found
_MOST_TIES = 16  # each costs some passes; other last bits of the weights tip a few in 300 steps of a small network

_Choices = Mapping[Hashable, Taken]


class Tip(NamedTuple):
    """A pass in which a decision has fallen the other way."""

    outputs: Outputs
    taken: _Choices  # up to that decision's step
    place: str
    module: str | None


def tips(passes: Iterable[Pass], taken: _Choices, step: int = 0) -> Iterator[Tip]:
    """The search for ties: those of the passes in which a decision of this step is not as it was `taken`.

    Each pass is the same program with other rounding, and is held to the decisions of the earlier steps.
    """
    before = {name: each for name, each in taken.items() if each.step < step}
    for run in passes if any(each.step == step for each in taken.values()) else ():
        decisions = Decisions()
        try:
            outputs = run([FirstSteps(step + 2), decisions, Replay(before)])  # a step goes on after `yield`
        except Unavailable:
            continue
        own = {name: each for name, each in decisions.taken.items() if each.step == step}
        others = (each for name, each in own.items() if name in taken and not each.is_as(taken[name]))
        if first := next(others, None):
            yield Tip(outputs, before | own, first.place, first.module)


def without_ties(
    float64: Float64, reference: Golden, slack: float, first: Departure
) -> tuple[Departure | None, str | None]:
    """What is left of a departure once tied decisions fall as in the reference, and the place of the first tie."""
    found: Departure | None = first
    taken, places = float64.run().decisions.taken, list[str]()
    if _is_no_tie(first, reference, float64.run().decisions):
        return first, None
    while found and len(places) < _MOST_TIES and (tipped := _tipped_back(float64, taken, reference, slack, found.step)):
        (_, fixed, place, _), decisions, step = tipped, Decisions(), found.step
        found = departure(float64.again([decisions, Replay(fixed)]), reference, slack)
        if found and found.step <= step:
            return first, None
        taken = decisions.taken | dict(fixed)
        places.append(f"{place} at step {step}" if float64.runner.is_run else place)
    return found, None if found else places[0]


def may_be_a_tie(outputs: Outputs, golden: Golden, precision: Precision, found: Sequence[Difference]) -> bool:
    """A tie explains neither another dtype, nor a difference that the user's own tolerance rules out."""
    values_alone = failures(outputs, golden, precision, check_dtypes=False)
    return values_alone == list(found) and not any(difference.source == "user" for difference in found)


def may_be_drift(differences: Sequence[Difference]) -> bool:
    """Drift explains neither another structure, nor a difference that the user's own tolerance rules out."""
    return not any(each.kind == "structure" or each.source == "user" for each in differences)


def tipped_in(golden: Golden) -> str | None:
    """The first decision of a golden's run that fell otherwise than in float64. For a reference: under a nudge."""
    accuracy = golden.record.accuracy.get(golden.record.key.precision)
    if accuracy is None and golden.record.origin == "run" and "ties" in golden.record.lacks:
        return "the golden's own run"  # which did not say
    return accuracy.tipped if accuracy else None


def has_tie(float64: Float64, taken: _Choices, step: int = 0) -> bool:
    """Whether other last bits could tip a decision of this step."""
    return any(_widest_tips(float64, taken, step))


def _widest_tips(float64: Float64, taken: _Choices, step: int) -> Iterator[Tip]:
    """Only their decisions count."""
    nudges = (Nudge(0, bits * LAST_BIT) for bits in (SEARCH_BITS, -SEARCH_BITS))
    return tips([functools.partial(float64.unscored, nudge=each) for each in nudges], taken, step)


def _given_other_values(float64: Float64, reference: Golden, slack: float) -> set[str | None]:
    """The modules whose first call gets about the stored input, but not within its limit."""
    stored = Trace.stored_in(reference)
    if stored is None or float64.has_backward:
        return set()
    now, firsts = float64.trace(backward=False), dict[str | None, int]()
    for at, event in enumerate(now.events):
        firsts.setdefault(event.module, at)
    found = drifts(now, stored, rounds_itself=False)
    return {name for name, at in firsts.items() if at in found and found[at].ratio > slack and found[at].share < NEAR}


def _is_no_tie(found: Departure, reference: Golden, decisions: Decisions) -> bool:
    """A gradient's decision comes after the loss, and none explains an update with other settings."""
    prints, steps = found.prints, reference.record.steps
    if prints is None or steps is None or found.start is None:
        return False
    if found.start.phase == "update":
        return bool(other_settings(prints.settings, steps.settings, found.step))
    has_other_loss = any(each.site.role == "loss" and each.site.step == found.step for each in found.differences)
    return has_other_loss and not decisions.can_move_values and not prints.has_rounds


def _nudged(float64: Float64, sample: int, bits: float) -> Pass:
    return functools.partial(float64.again, nudge=Nudge(sample, bits * LAST_BIT))


def _tipped_back(float64: Float64, taken: _Choices, reference: Golden, slack: float, step: int) -> Tip | None:
    """A pass in which the same code gets through this step."""
    if too_late := _given_other_values(float64, reference, slack):
        earliest = {tip.module for tip in _widest_tips(float64, taken, step)}
        if earliest <= too_late and (earliest or not tipped_in(reference)):  # it differs before any tie
            return None
    elif not tipped_in(reference) and not has_tie(float64, taken, step):
        return None
    passes = [_nudged(float64, sample // 2, (-1) ** sample * (1 + sample // 4)) for sample in range(_TRIES)]
    if float64.run().way.device != CPU:  # an exact tie may fall otherwise on each device
        passes.append(float64.on_the_cpu().again)
    return next(
        (tip for tip in tips(passes, taken, step) if not departure(tip.outputs, reference, slack, step + 1)), None
    )
