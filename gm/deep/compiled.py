"""Compiled code at 16 bits. No pass with twins runs it, and its rounding hides a fault from the output check."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gm.compare.bounds import FINE_FACTOR
from gm.compare.comparators.base import tensors_of
from gm.compare.outputs import Outputs
from gm.deep.errors import error_at_most, error_of, fetched, is_judged, largest
from gm.deep.modules import floor_of
from gm.deep.passes import DeepPasses
from gm.environment.flags import STRICT
from gm.result import UNBOUNDED
from gm.run.placement import placed
from gm.run.runner import Run
from gm.schema import RelativeError
from gm.tensors.kinds import widened_to

_MOST_OFF = 0.01  # an output that float32 gets no better is noise, as is a gradient that is zero but for rounding
_GROWTH = 2  # times eager code's error: a compiler rounds less often, and other kernels stay within 1.5
_MANY = 256  # elements: the RMS error of fewer varies by more than that


@dataclass(frozen=True)
class CompiledFault:
    path: str
    error: RelativeError
    limit: RelativeError


def in_own_dtypes(passes: DeepPasses, run: Run) -> tuple[CompiledFault | None, float]:
    """The first output that is much further from float64 than eager code's, and the smallest change that would be.

    Decisions cannot be replayed inside a graph, so where one can tip, only the output check is left. So it is at TF32,
    which a compiler may use for products that eager code makes in float32.
    """
    float64 = passes.float64(run.flags).run()
    if float64.decisions.can_move_values or run.flags.precision == "tf32":
        return None, UNBOUNDED
    eager = dict(_pairs(passes.runner.again(run.flags, device=passes.device), float64.outputs, gradients=False))
    seen = []
    for place, (real, exact) in _pairs(run.outputs, float64.outputs, gradients=False):
        if place in eager and exact.numel() >= _MANY:
            own, theirs = (float(error_at_most(each, exact)[0]) for each in (real, eager[place][0]))
            limit = max(_GROWTH * theirs, floor_of(0).rms)
            if own > limit:
                return CompiledFault(place[0], RelativeError(own, own), RelativeError(limit, limit)), limit
            seen.append(math.sqrt(limit**2 - own**2) if math.isfinite(own + theirs) else UNBOUNDED)
    return None, max(seen, default=UNBOUNDED)


def in_float32(passes: DeepPasses, run: Run) -> CompiledFault | None:
    """The same for a float32 copy, which shows far smaller faults. It raises `Unavailable` if that does not run.

    A large backward pass always has a tied decision, so its gradients are left out.
    """
    runner, float64 = passes.runner, passes.float64(run.flags)
    exact, gradients = float64.in_float32(), not float64.run().decisions.taken
    widen = functools.partial(widened_to, torch.float32)

    def errors(*, compiled: bool) -> dict[tuple[str, str], RelativeError]:
        within = [placed(runner.parts, None, widen)]
        own = runner.again(STRICT, device=passes.device, within=within, change=lambda _, x: widen(x), compiled=compiled)
        return {place: fetched([error_of(*pair)])[0] for place, pair in _pairs(own, exact, gradients=gradients)}

    eager = errors(compiled=False)
    for place, error in errors(compiled=True).items():
        if place in eager and eager[place].rms < _MOST_OFF:
            limit = largest([floor_of(0), eager[place].times(FINE_FACTOR)])
            if error.over(limit) > 1:
                return CompiledFault(place[0], error, limit)
    return None


def _pairs(
    real: Outputs, exact: Outputs, *, gradients: bool
) -> Iterator[tuple[tuple[str, str], tuple[Tensor, Tensor]]]:
    """By path and field."""
    for output in real:
        if (other := exact.by_path.get(output.path)) and (gradients or not output.gradient):
            own = tensors_of(output.comparator.lined_up(output.fields, other.fields))
            for field, wide in tensors_of(other.fields).items():
                if field in own and is_judged(own[field]) and own[field].shape == wide.shape:
                    yield (output.path, field), (own[field], wide)
