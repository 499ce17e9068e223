"""Recording the float64 reference, with a limit for each row, column and channel.

Every weight, input and computed constant is moved by float32's last bit, twice, or three times if an output has under
16 elements. The limit is 16 times the change that follows. An element gets the tightest limit of the slices that it
lies in, so that a column of box coordinates does not widen the limit of the scores beside it.

A float32 pass's own rounding mostly moves the result about as far as a nudge does. Where it does, and both move it
little, it is the second sample, which saves a pass.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import torch
from torch import Tensor

from gm.compare.bounds import Calibration
from gm.compare.comparators.base import tensors_of
from gm.compare.outputs import Output, Outputs
from gm.compare.slices import largest_below
from gm.judge.errors import FEW, error_at_most, is_judged
from gm.judge.steps import ZERO_GRADIENT
from gm.key import Key
from gm.measure.assemble import Limits, assemble
from gm.measure.bluntness import is_blunt
from gm.measure.refusals import is_blind
from gm.measure.step_limits import LOOK_BACK, NUDGE_SCALE, first_wider, pooled, with_bounds, with_steps
from gm.measure.trials import Trial, limit_from
from gm.run.blame import Unavailable
from gm.run.decisions import Replay
from gm.run.float64 import Float64, Float64Pass
from gm.run.nudge import LAST_BIT, Nudge
from gm.run.steps.progress import FirstSteps
from gm.run.trace.calls import Trace, Tracer
from gm.run.trace.prints import StepOutputs, lined_up, prints_of, size_of
from gm.schema import Accuracy, Golden
from gm.tensors.blocks import kept
from gm.tensors.kinds import is_inexact
from gm.tensors.tree import Leaf

_TYPICAL, _MOST = 1.4, 3  # times a nudge's effect. In the sweep, float32's error is between 0.5 and 3 times that
_CALM = 8 * LAST_BIT  # a model that amplifies more does so in few directions, and its samples are often small by luck
_UNCHANGED = 1e-12  # of the largest fingerprint: float64 sums in another order
_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}


@dataclass(frozen=True)
class Reference:
    golden: Golden
    is_steady: bool  # a last bit tips none of its decisions
    sharp: frozenset[str]  # the outputs that it checks something of
    blunt: frozenset[str] = frozenset()  # those of which it would pass a change of 1%


def record_reference(float64: Float64, key: Key, real: Outputs) -> Reference:
    """`real` is the model's own result, maybe with scores. Its dtypes say how finely the reference has to be stored.

    The nudged passes take the plain one's decisions, so no tie widens a limit.
    """
    float64.expect_trace()
    run, trials, tipped, is_run = float64.run(), list[Trial](), [], float64.runner.is_run
    if not is_finite(run.outputs) and is_finite(real):
        raise Unavailable("the model gives NaN or infinity in float64")
    can_trace = not float64.has_backward or _can_be_traced(float64)
    moved_trace = Tracer(float64.runner.parts, float64.has_backward) if can_trace else None
    stored = Outputs(run.outputs.layout, {o.path: as_stored(o, real.by_path.get(o.path)) for o in run.outputs})
    for sample in range(2 if is_run or not _has_few(run.outputs) else 3):  # a run's earlier steps are samples too
        replay = Replay(run.decisions.taken)
        within = [moved_trace, replay] if moved_trace and not trials else [replay]
        moved = float64.again(within, Nudge(sample))
        trials.append(Trial("nudge", False, moved, scale=NUDGE_SCALE))
        tipped.append(None if is_run else replay.tipped)
        if not (is_run or sample or _has_few(run.outputs)) and _is_like_a_nudge(real, trials[0], stored):
            trials.append(Trial("float32", False, real, scale=NUDGE_SCALE / _TYPICAL))
            break
    limits = pooled(_limits(stored, trials), stored, LOOK_BACK, 0)
    bare = assemble(key.at("fp32"), "run", stored, {"fp32": limits}, ignore_faint=True)
    trace, tie = _trace(float64, moved_trace), any(tipped)
    record = msgspec.structs.replace(
        bare.record,
        unavailable=inexact_in(run),
        modules=trace.modules if trace else {},
        accuracy={"fp32": Accuracy(tipped=next(filter(None, tipped)))} if tie else {},
    )
    golden = Golden(record, bare.tensors | (trace.tensors() if trace else {}))
    if isinstance(run.outputs, StepOutputs):
        golden = with_steps(golden, run.outputs, [prints_of(trial.outputs) for trial in trials])
        golden = with_bounds(golden, float64.held.start if float64.held else None, first_wider(golden, 1))
        return Reference(golden, True, frozenset(stored.by_path))
    return Reference(
        golden,
        not tie,
        frozenset(output.path for output in stored if not is_blind(output, limits[output.path])),
        frozenset(output.path for output in stored if is_blunt(output, limits[output.path])),
    )


def _limits(stored: Outputs, trials: Sequence[Trial]) -> Limits:
    calibration = Calibration("fp32", exact_rows=True, local=True)
    for_gradients = dataclasses.replace(calibration, least=ZERO_GRADIENT * _largest_gradient(stored))
    return {o.path: limit_from(o, trials, for_gradients if o.is_beside else calibration) for o in stored}


def _is_like_a_nudge(real: Outputs, moved: Trial, stored: Outputs) -> bool:
    """Whether the real result is about as near as the moved one, and within the limits of that in each slice."""
    ours, nudged, exact = real.leaves(), moved.outputs.leaves(), stored.leaves()
    if not ours.keys() == nudged.keys() == exact.keys():
        return False
    if not all(_is_as_near(ours[place], nudged[place], leaf) for place, leaf in exact.items() if is_inexact(leaf)):
        return False
    limits = _limits(stored, [moved])
    return all(o.comparator.agrees(real.by_path[o.path].fields, o.fields, limits[o.path]) for o in stored)


def _is_as_near(*leaves: Leaf) -> bool:
    tensors = [each for each in leaves if isinstance(each, Tensor) and is_judged(each)]
    if len(tensors) < len(leaves) or len({each.shape for each in tensors}) > 1:
        return False
    real, moved, exact = tensors
    rounded, nudged = (error_at_most(each, exact).rms for each in (real, moved))
    return rounded <= _MOST * nudged and max(rounded, nudged) <= _CALM


def _can_be_traced(float64: Float64) -> bool:
    """Tracing gradients changes a pass that relies on a module to work in place. Only a run's prints show that."""
    if not float64.runner.is_run or not float64.runner.parts.roots:
        return False
    try:
        float64.trace(backward=True)
    except Unavailable:
        return False
    assert float64.traced is not None
    plain, traced = prints_of(float64.run().outputs), prints_of(float64.traced)
    first, moved = plain.values[:1], lined_up(traced, plain.columns, 1)
    is_whole = plain.of_kind("gradient", "output")  # a further optimizer may follow the end of that pass
    return (
        bool((size_of(moved - first) <= _UNCHANGED * size_of(first).max())[:, is_whole].all())
        if first.numel()
        else False
    )


def _has_few(outputs: Outputs) -> bool:
    return any(
        is_inexact(each) and each.numel() < FEW for output in outputs for each in tensors_of(output.fields).values()
    )


def inexact_in(run: Float64Pass) -> dict[str, str]:
    """What had to run with fewer bits, and why."""
    unseen = dict.fromkeys(sorted(f"a kernel in {name or 'the model'}" for name in run.unseen), "gm cannot see it")
    return dict.fromkeys(sorted(run.in_float32), "it has no float64 kernel") | unseen


def as_stored(output: Output, real: Output | None) -> Output:
    """float32 is finer than the limit. Only a model that itself gives float64 may need that range."""
    own = tensors_of(real.fields) if real else {}
    narrowed = {
        field: kept(tensor, _NARROWER[tensor.dtype])
        for field, tensor in tensors_of(output.fields).items()
        if tensor.dtype in _NARROWER and (field not in own or own[field].dtype != tensor.dtype)
    }
    return dataclasses.replace(output, fields=output.fields | narrowed, tolerance=None)


def _trace(float64: Float64, moved: Tracer | None) -> Trace | None:
    """`moved` has followed a nudged pass already."""
    parts, backward = float64.runner.parts, float64.has_backward
    with contextlib.suppress(Unavailable):  # a failure then names no module
        if parts.roots:
            if moved is None:
                moved = Tracer(parts, backward)
                float64.again([FirstSteps(1), moved, Replay(float64.run().decisions.taken)], Nudge(0))
            return float64.trace(backward=backward).with_noise([moved.trace(parts)])
    return None


def is_finite(outputs: Outputs) -> bool:
    if isinstance(outputs, StepOutputs) and outputs.prints.first_not_finite():
        return False
    return all(output.comparator.is_finite(output.fields) for output in outputs)


def _largest_gradient(outputs: Outputs) -> float:
    tensors = (
        tensor for output in outputs if output.site.role == "gradient" for tensor in tensors_of(output.fields).values()
    )
    return max((largest_below(t, math.inf) for t in tensors if is_inexact(t)), default=0.0)
