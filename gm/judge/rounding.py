"""Code that no pass with twins can run, as that of a compiler or an engine: it may not round worse than eager code."""

from __future__ import annotations

import math
from collections.abc import Iterator

from torch import Tensor

from gm.compare.comparators.base import tensors_of
from gm.compare.outputs import Output, Outputs
from gm.judge.errors import FEW, error_at_most, is_judged
from gm.judge.faults import Fault
from gm.result import UNBOUNDED

_GROWTH = 2  # times eager code's error: a compiler rounds less often, and other kernels stay within 1.5
_MANY = 256  # elements: the RMS error of fewer varies by more than that, and may be twice as large again
_MOST_OFF = 0.25  # an output that eager code gets no better is noise, as is a gradient that is zero but for rounding

Pair = tuple[Output, Tensor, Tensor]  # one of an output's tensors, and its exact value


def worse_rounding(real: Outputs, eager: Outputs, exact: Outputs, floor: float) -> tuple[Fault | None, float]:
    """The first output that is much further from `exact` than eager code's, and the smallest change that would be."""
    trusted, seen = dict(pairs(eager, exact)), []
    for place, (output, own, wide) in pairs(real, exact):
        if place in trusted and wide.numel() >= FEW:
            error, theirs = (float(error_at_most(each, wide)[0]) for each in (own, trusted[place][1]))
            growth = _GROWTH if wide.numel() >= _MANY and not output.is_beside else 2 * _GROWTH
            limit = max(growth * theirs, floor)
            if error > limit and theirs < _MOST_OFF and not output.tolerance:
                return Fault.by_rms("compiled", output.site, error, limit, output.path), limit
            if not output.is_beside:
                seen.append(math.sqrt(max(0, limit**2 - error**2)) if math.isfinite(error + theirs) else UNBOUNDED)
    return None, max(seen, default=UNBOUNDED)


def pairs(real: Outputs, exact: Outputs) -> Iterator[tuple[tuple[str, str], Pair]]:
    """By path and field."""
    for output in real:
        if other := exact.by_path.get(output.path):
            own = tensors_of(output.comparator.lined_up(output.fields, other.fields))
            for field, wide in tensors_of(other.fields).items():
                if field in own and is_judged(own[field]) and own[field].shape == wide.shape:
                    yield (output.path, field), (output, own[field], wide)
