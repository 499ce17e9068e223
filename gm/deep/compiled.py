"""Compiled code, which no pass with twins runs. Rounding to 16 bits hides its faults, so a float32 copy is run."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gm.compare.bounds import FINE_FACTOR
from gm.compare.comparators.base import tensors_of
from gm.compare.outputs import Outputs
from gm.deep.errors import error_of, fetched, is_judged, largest
from gm.deep.modules import floor_of
from gm.deep.passes import DeepPasses
from gm.environment.flags import STRICT, Flags
from gm.run.placement import placed
from gm.schema import RelativeError
from gm.tensors.kinds import widened_to

_MOST_OFF = 0.01  # an output that float32 gets no better is noise, as is a gradient that is zero but for rounding


@dataclass(frozen=True)
class CompiledFault:
    path: str
    error: RelativeError
    limit: RelativeError


def compiled_fault(passes: DeepPasses, flags: Flags) -> CompiledFault | None:
    """The first output that compiled code gives far less exactly than eager code. It raises `Unavailable`.

    Decisions cannot be replayed inside a graph, and a large backward pass always has a tied one.
    """
    runner, float64 = passes.runner, passes.float64(flags)
    widen = functools.partial(widened_to, torch.float32)

    def copy(*, compiled: bool) -> Outputs:
        weights = placed(runner.parts, None, widen)
        return runner.again(
            STRICT, device=passes.device, within=[weights], change=lambda _, x: widen(x), compiled=compiled
        )

    exact, has_ties = float64.in_float32(), bool(float64.run().decisions.taken)
    eager = dict(_errors(copy(compiled=False), exact, gradients=not has_ties))
    for place, error in _errors(copy(compiled=True), exact, gradients=not has_ties):
        if place in eager and eager[place].rms < _MOST_OFF:
            limit = largest([floor_of(0), eager[place].times(FINE_FACTOR)])
            if error.over(limit) > 1:
                return CompiledFault(place[0], error, limit)
    return None


def _errors(outputs: Outputs, exact: Outputs, *, gradients: bool) -> Iterator[tuple[tuple[str, str], RelativeError]]:
    for output in outputs:
        if (other := exact.by_path.get(output.path)) and (gradients or not output.gradient):
            own = tensors_of(output.comparator.lined_up(output.fields, other.fields))
            for field, wide in tensors_of(other.fields).items():
                if _are_paired(own.get(field), wide):
                    yield (output.path, field), fetched([error_of(own[field], wide)])[0]


def _are_paired(real: Tensor | None, exact: Tensor) -> bool:
    return real is not None and is_judged(real) and real.shape == exact.shape
