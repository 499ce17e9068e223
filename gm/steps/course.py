"""Whether the real run takes the course that it takes in float64.

With twins nothing overflows or underflows and a GradScaler is off, so a run that misuses one goes wrong only in its
real pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gm.deep.errors import unit_of
from gm.environment.flags import Flags
from gm.run.nudge import Nudge
from gm.run.steps.prints import Prints
from gm.run.steps.progress import FirstSteps
from gm.schema import ColumnKind, Phase
from gm.steps.passes import StepPasses, prints_of
from gm.steps.rounding import shares_off
from gm.steps.ties import Ties
from gm.tensors.kinds import SIXTEEN_BITS

_STEPS = 8  # enough for weights that stand still to show in the gradients, and too few for drift to compound
_GROWTH = 4  # times what weights and inputs that are moved by a rounding of bfloat16 do to that step
_SAMPLES = 4  # of that move, before a run is blamed: four projections measure one only within a factor of 3
_JUDGED: tuple[tuple[ColumnKind, Phase, float], ...] = (("gradient", "backward", 0.1), ("update", "update", 0.5))


@dataclass(frozen=True)
class Stray:
    step: int
    phase: Phase
    share: float  # of their size, by which that step's gradients or updates are off
    limit: float


def first_stray(passes: StepPasses, flags: Flags) -> Stray | None:
    """Weights that are trained in 16 bits lose their small updates by design, and are not judged."""
    runner, ties = passes.runner, Ties()
    if any(tensor.requires_grad and tensor.dtype in SIXTEEN_BITS for tensor in runner.parts.state().values()):
        return None
    real = prints_of(runner.again(flags, device=passes.device, within=[FirstSteps(_STEPS), ties]))
    overflow = real.first_not_finite("gradient")  # from there a GradScaler skips steps that float64 takes
    count = overflow[0] if overflow else len(real.values)
    if not count or not real.of_kind("gradient").any():
        return None

    def in_float64(nudge: Nudge | None) -> Prints:
        return prints_of(passes.float64(flags).again([FirstSteps(count), Ties(ties.steps)], nudge))

    exact, moved, stray = in_float64(None), list[Prints](), None
    for sample in range(_SAMPLES):
        moved.append(in_float64(Nudge(sample, unit_of(torch.bfloat16))))
        if (stray := _beyond(real, exact, moved)) is None:
            break
    return stray


def _beyond(real: Prints, exact: Prints, moved: Sequence[Prints]) -> Stray | None:
    strays = []
    for kind, phase, floor in _JUDGED:
        shares, noise = shares_off(real, exact, kind), torch.stack([shares_off(each, exact, kind) for each in moved])
        limits = (_GROWTH * noise.amax(0).cummax(0).values).clamp_min(floor)
        for step in (shares > limits).nonzero()[:1, 0].tolist():
            strays.append(Stray(step, phase, float(shares[step]), float(limits[step])))
    return min(strays, key=lambda stray: stray.step, default=None)
