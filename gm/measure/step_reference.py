"""Recording the float64 reference of a run, with a limit for each step."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence

import msgspec
import torch
from torch import Tensor

from gm.compare.bounds import FINE_FACTOR, Calibration
from gm.compare.outputs import Outputs
from gm.key import Key
from gm.measure.assemble import Limits, assemble
from gm.measure.reference import NUDGE_SCALE, Reference, as_stored, inexact_in, is_finite
from gm.measure.trials import Trial, limit_from
from gm.names import step_of
from gm.run.blame import Unavailable
from gm.run.nudge import Nudge
from gm.run.steps.prints import Prints, lined_up, size_of
from gm.run.steps.progress import FirstSteps
from gm.run.trace import Trace
from gm.schema import STEP_LIMITS, STEP_PRINTS, Golden, Limit, Steps
from gm.steps.passes import StepFloat64, prints_of
from gm.steps.reference import PRINT_FLOOR, zero_floor
from gm.steps.ties import Ties

_NUDGES = 2  # few are enough, since the steps before each one are further samples of its noise
_LOOK_BACK = 4  # steps: with two nudges that makes the ten samples which a single number needs
# Adam divides a gradient that is zero but for float64's rounding by its `eps`. Another order of summation can make that
# rounding ten times as large, and last bits do not show it.
_ZERO_GRADIENT_ROOM = 256
_ROUNDED_UP = 1 + 2**-7  # so that storing a limit in bfloat16 never lowers it


def record_step_reference(float64: StepFloat64, key: Key, real: Outputs) -> Reference:
    """`real` is the run's own result. The nudged passes take the plain one's decisions, so no tie widens a limit."""
    run = float64.run()
    prints = prints_of(run.outputs)
    if (not is_finite(run.outputs) and is_finite(real)) or (
        prints.first_not_finite() and not prints_of(real).first_not_finite()
    ):
        raise Unavailable("the run gives NaN or infinity in float64")
    moved = [float64.again([Ties(float64.ties.steps)], Nudge(sample)) for sample in range(_NUDGES)]
    trials = [Trial("nudge", False, outputs, scale=NUDGE_SCALE) for outputs in moved]
    stored = Outputs(run.outputs.layout, {o.path: as_stored(o, real.by_path.get(o.path)) for o in run.outputs})
    calibration = Calibration("fp32", exact_rows=True, local=True)
    limits = pooled({output.path: limit_from(output, trials, calibration) for output in stored}, _LOOK_BACK, 0)
    bare, trace = assemble(key.at("fp32"), "run", stored, {"fp32": limits}, ignore_faint=True), _trace(float64)
    own = _limits(prints, [prints_of(outputs) for outputs in moved])
    record = msgspec.structs.replace(
        bare.record,
        unavailable=inexact_in(run),
        modules=trace.modules if trace else {},
        steps=Steps(len(own), columns=prints.columns, tensors=tuple(prints.sizes), lost_at=_lost_at(prints, own)),
    )
    tensors = {STEP_PRINTS: prints.values.float(), STEP_LIMITS: (own * _ROUNDED_UP).bfloat16()}
    golden = Golden(record, bare.tensors | tensors | (trace.tensors() if trace else {}))
    return Reference(golden, True, frozenset(stored.by_path))


def pooled(limits: Mapping[str, Limit], back: int, ahead: int) -> Limits:
    """Raise each output's limit to that of the same output in the steps around it: one sample can be small by luck."""
    found = {}
    for path, limit in limits.items():
        step, bounds = step_of(path), dict(limit.bounds)
        rest = path.removeprefix(str(step))
        paths = () if step is None else (f"{other}{rest}" for other in range(step - back, step + ahead + 1))
        near = [limits[other].bounds for other in paths if other in limits]
        for field, bound in limit.bounds.items():
            atol = max((each[field].atol for each in near if field in each), default=0.0)
            if atol > bound.atol and not bound.slices:  # a tensor with slices has many samples of its own
                bounds[field] = msgspec.structs.replace(bound, atol=atol, small=None)
        found[path] = msgspec.structs.replace(limit, bounds=bounds)
    return found


def _limits(prints: Prints, moved: Sequence[Prints]) -> Tensor:
    """[step, column]. Noise is pooled as a share of the size, since one step's may be far larger than the next's."""
    steps, sizes = len(prints.values), size_of(prints.values)
    if not prints.columns:
        return sizes
    noise = torch.stack([size_of(lined_up(each, prints.columns, steps) - prints.values) for each in moved]).amax(0)
    padded = torch.nn.functional.pad(torch.stack([noise, sizes]), (0, 0, _LOOK_BACK, 0))
    most_noise, largest = padded.unfold(1, _LOOK_BACK + 1, 1).amax(-1)
    noise = torch.maximum(noise, (most_noise / largest).nan_to_num(0.0, 0.0) * sizes)
    floor = zero_floor(prints.columns, sizes, prints.sizes)
    is_faint = ((sizes <= floor).all(0) & prints.of_kind("gradient")).tolist()
    faint = {column.name for column, is_so in zip(prints.columns, is_faint, strict=True) if is_so}
    room = sizes.new_tensor([_ZERO_GRADIENT_ROOM if c.is_weight and c.name in faint else 1 for c in prints.columns])
    return FINE_FACTOR * NUDGE_SCALE * noise * room + PRINT_FLOOR * sizes


def _lost_at(prints: Prints, limits: Tensor) -> int | None:
    """The first step in which most of what the forward pass computes could as well be zero."""
    forward = prints.of_kind("output", "yield")
    if not forward.any():
        return None
    shares = limits[:, forward] / size_of(prints.values[:, forward]).cummax(0).values
    lost = (shares.nan_to_num(0.0, 0.0).median(1).values[1:] > 1).nonzero()
    return int(lost[0]) + 1 if len(lost) else None


def _trace(float64: StepFloat64) -> Trace | None:
    """Of the first step, forward and backward."""
    take = functools.partial(Trace.take, float64.runner.parts, backward=True)
    with contextlib.suppress(Unavailable):  # a failure then names a parameter, or no module
        if float64.runner.parts.roots:
            moved = take(lambda within: float64.again([FirstSteps(1), *within, Ties(float64.ties.steps)], Nudge(0)))
            return take(lambda within: float64.again([FirstSteps(1), *within])).with_noise([moved])
    return None
