"""Ties in a form: decisions that its rounding tips the other way. gm cannot replay decisions inside a graph.

A form passes by a tie if two things hold. Moving the eager model's weights and inputs by their last bits flips a
decision, and moves each failing output about as far as the form does. And away from the tie the two agree: in float64,
with weights and inputs moved by 0.1%, or at 16 bits as float32 copies.
"""

from __future__ import annotations

import contextlib
import functools
from dataclasses import replace

import torch

from gm.compare.differences import distances, failures
from gm.forms.comparison import Comparison, FormRuns
from gm.forms.source import Conditions
from gm.judge.passes import Passes
from gm.judge.ties import SEARCH_BITS, may_be_a_tie, tips
from gm.key import Precision
from gm.run.blame import Unavailable
from gm.run.decisions import Decisions
from gm.run.nudge import LAST_BIT, Perturbation

_SAMPLES = 8  # each tips a tied decision every other time, so all miss it once in 256
_REACH = 4  # a form may tip several decisions at once that the samples tip one at a time
_MOVE = 2.0**-10  # a thousand times the noise, so that a tie is gone, and too little to change what a model does
_MOVES = 3  # a moved model may have a tie of its own
_CLEARLY = 4  # times closer to the eager model that a form has to come for a tie to count as shown


def shown_tie(runs: FormRuns, failed: Comparison, precision: Precision) -> str | None:
    """The decision that explains a failure, if the form agrees with the eager model wherever that is not tied.

    A large backward pass always has a ReLU near 0, so gradients are first tried in float64, which has no ties.
    """
    place = tied_decision(runs, failed, precision)
    if place is None:
        return None
    tried = [replace(failed.conditions, move=Perturbation(sample, _MOVE)) for sample in range(_MOVES)]
    if all(each.site.role == "gradient" for each in failed.differences):
        tried.insert(0, replace(failed.conditions, dtype=torch.float64))
    return place if any(_agrees(runs, conditions, failed, precision) for conditions in tried) else None


def tied_decision(runs: FormRuns, failed: Comparison, precision: Precision) -> str | None:
    """The decision that rounding can tip in the eager model, if that moves each failing output about as far."""
    conditions, golden = failed.conditions, failed.golden
    for outputs, own in zip(failed.ranks, failed.by_rank, strict=True):
        is_recast = any(each.kind == "structure" for each in own) and not may_be_a_tie(outputs, golden, precision, own)
        if is_recast or any(each.source == "user" for each in own):
            return None
    unexplained, place, flags = failed.differences, None, conditions.flags
    size = runs.eager.unit(conditions) or SEARCH_BITS * LAST_BIT / 2
    with contextlib.suppress(Unavailable), runs.eager.runner(conditions, gradients=runs.has_gradients) as eager:
        eager.again(flags, within=[decisions := Decisions()])
        moved = functools.partial(Passes(eager, eager.device).moved, flags)
        for tip in tips((functools.partial(moved, Perturbation(n, size)) for n in range(_SAMPLES)), decisions.taken):
            over = {d.path: d.ratio for d in reversed(failures(tip.outputs, golden, precision, check_dtypes=False))}
            left = [each for each in unexplained if each.ratio > _REACH * over.get(each.path, _nearly(over))]
            unexplained, place = left, place or (tip.place if len(left) < len(unexplained) else None)
            if not unexplained:
                return place
    return None


def _agrees(runs: FormRuns, conditions: Conditions, failed: Comparison, precision: Precision) -> bool:
    most = min(1.0, max(each.ratio for each in failed.differences) / _CLEARLY)
    judge = functools.partial(distances, precision=precision, check_dtypes=False)
    with contextlib.suppress(Exception):  # the form does not run so
        found = runs.compare(conditions, runs.beside(conditions, failed.golden), judge)
        return all(each.ratio <= most for each in found.differences)
    return False


def _nearly(failing: dict[str, float]) -> float:
    """Where a tie fails some outputs, it may leave others just under their limit."""
    return 1.0 if failing else 0.0
