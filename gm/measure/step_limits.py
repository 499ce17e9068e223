"""The limits of each step of a run in float64."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import msgspec
import torch
from torch import Tensor

from gm.compare.outputs import Outputs
from gm.judge.steps import stored_prints, zero_floor
from gm.limits import FINE, FLOAT32_UNIT
from gm.measure.assemble import Limits
from gm.run.trace.prints import Prints, StepOutputs, lined_up, size_of
from gm.schema import STEP_LIMITS, STEP_PRINTS, Golden, Limit

# Of the factor for fine noise. Folding a BatchNorm rounds each weight three times, and takes a fifth of the limit.
NUDGE_SCALE = 0.5
LOOK_BACK = 4  # steps: with two nudges that makes the ten samples which a single number needs
# Adam divides a gradient that is zero but for float64's rounding by its `eps`. Another order of summation can make that
# rounding ten times as large, and last bits do not show it.
_ZERO_GRADIENT_ROOM = 256
_ROUNDED_UP = 1 + 2**-7  # so that storing a limit in bfloat16 never lowers it


def with_steps(golden: Golden, outputs: StepOutputs, moved: Sequence[Prints]) -> Golden:
    """With a run's gradients and updates, under the limits that `moved` call for."""
    limits = _limits(prints := outputs.prints, moved)
    own = {"columns": prints.columns, "tensors": tuple(prints.sizes), "settings": prints.settings}
    steps = msgspec.structs.replace(outputs.steps(), **own)
    tensors = {STEP_PRINTS: prints.values.float(), STEP_LIMITS: (limits * _ROUNDED_UP).bfloat16()}
    return Golden(msgspec.structs.replace(golden.record, steps=steps), golden.tensors | tensors)


def with_bounds(reference: Golden, held_from: int | None, lost_at: int | None) -> Golden:
    """With the steps from which a chaotic run is held, and from which it is not checked."""
    assert reference.record.steps is not None
    steps = msgspec.structs.replace(reference.record.steps, held_from=held_from, lost_at=lost_at)
    return Golden(msgspec.structs.replace(reference.record, steps=steps), reference.tensors)


def first_wider(reference: Golden, share: float) -> int | None:
    """The first later step in which most of what the forward pass computes could change by this share, and pass."""
    prints = stored_prints(reference)
    forward = prints.of_kind("output", "yield")
    if not forward.any():
        return None
    shares = reference.tensors[STEP_LIMITS][:, forward] / size_of(prints.values[:, forward]).cummax(0).values
    wider = (shares.nan_to_num(0.0, 0.0).median(1).values[1:] > share).nonzero()
    return int(wider[0]) + 1 if len(wider) else None


def pooled(limits: Mapping[str, Limit], outputs: Outputs, back: int, ahead: int) -> Limits:
    """Raise each output's limit to that of the same output in the steps around it: one sample can be small by luck."""
    found, paths = {}, {(output.site.step, output.site.role, output.site.name): output.path for output in outputs}
    for path, limit in limits.items():
        site, bounds = outputs.by_path[path].site, dict(limit.bounds)
        steps = () if site.step is None else range(site.step - back, site.step + ahead + 1)
        near = [limits[paths[at]].bounds for step in steps if (at := (step, site.role, site.name)) in paths]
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
    padded = torch.nn.functional.pad(torch.stack([noise, sizes]), (0, 0, LOOK_BACK, 0))
    most_noise, largest = padded.unfold(1, LOOK_BACK + 1, 1).amax(-1)
    noise = torch.maximum(noise, (most_noise / largest).nan_to_num(0.0, 0.0) * sizes)
    floor = zero_floor(prints.columns, sizes, prints.sizes)
    is_faint = ((sizes <= floor).all(0) & prints.of_kind("gradient")).tolist()
    faint = {column.name for column, is_so in zip(prints.columns, is_faint, strict=True) if is_so}
    room = sizes.new_tensor([_ZERO_GRADIENT_ROOM if c.is_weight and c.name in faint else 1 for c in prints.columns])
    return FINE.margin * NUDGE_SCALE * noise * room + FINE.floor(FLOAT32_UNIT) * sizes  # prints are kept in float32
