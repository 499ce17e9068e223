"""Code that no pass with twins can run, as that of a compiler or an engine: it may not round worse than eager code."""

from __future__ import annotations

import math
from collections.abc import Iterator

from torch import Tensor

from gm.compare.comparators.base import tensors_of
from gm.compare.outputs import Output, Outputs
from gm.judge.errors import FEW, error_at_most, is_judged
from gm.judge.faults import Fault
from gm.judge.gain import gain_of
from gm.limits import COMPILED, COMPILED_FEW, COMPILED_GAIN
from gm.result import UNBOUNDED

_MANY = 256  # elements: the RMS error of fewer varies more than its margin allows
_MOST_OFF = 0.25  # an output that eager code gets no better is noise, as is a gradient that is zero but for rounding
_MOSTLY = 0.7  # of an error: by chance, a quarter of one in 16 elements is gain

Pair = tuple[Output, Tensor, Tensor]  # one of an output's tensors, and its exact value


def worse_rounding(
    real: Outputs, eager: Outputs, exact: Outputs, unit: float, *, may_round_more: bool, may_tip: bool = False
) -> tuple[Fault | None, float]:
    """The first output that is much further from `exact` than eager code's, and the smallest change that would be.

    Where a decision `may_tip`, any error could be a tie's. But that has no direction, so the gain is still judged.
    An engine `may_round_more` often than eager code, which a compiler does not.
    """
    trusted, seen = dict(pairs(eager, exact)), []
    for place, (output, own, wide) in pairs(real, exact):
        if place not in trusted or wide.numel() < FEW or output.tolerance:
            continue
        error, theirs = (error_at_most(each, wide).rms for each in (own, trusted[place][1]))
        rule = COMPILED if wide.numel() >= _MANY and not output.is_beside else COMPILED_FEW
        limit, gain = rule.limit(theirs, unit * may_round_more), abs(gain_of(own, wide))
        most_gain = max(COMPILED_GAIN.limit(theirs, unit), _MOSTLY * error)
        if theirs < _MOST_OFF and (gain > most_gain or (error > limit and not may_tip)):
            found = (gain, most_gain) if gain > most_gain else (error, limit)
            return Fault.by_rms("compiled", output.site, *found, output.path), limit
        if not output.is_beside:
            is_known = math.isfinite(error + theirs) and not may_tip
            seen.append(math.sqrt(max(0, limit**2 - error**2)) if is_known else UNBOUNDED)
    return None, max(seen, default=UNBOUNDED)


def pairs(real: Outputs, exact: Outputs) -> Iterator[tuple[tuple[str, str], Pair]]:
    """By path and field."""
    for output in real:
        if other := exact.by_path.get(output.path):
            own = tensors_of(output.comparator.lined_up(output.fields, other.fields))
            for field, wide in tensors_of(other.fields).items():
                if field in own and is_judged(own[field]) and own[field].shape == wide.shape:
                    yield (output.path, field), (output, own[field], wide)
