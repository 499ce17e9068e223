"""Compiled code. No pass with twins runs it, and rounding to 16 bits or a run's drift hides its faults."""

from __future__ import annotations

import functools

import torch

from gm.compare.outputs import Outputs
from gm.environment.flags import STRICT
from gm.judge.course import off_course
from gm.judge.errors import error_of, fetched
from gm.judge.faults import Fault
from gm.judge.passes import Passes
from gm.judge.rounding import pairs, worse_rounding
from gm.limits import COMPILED_COPY
from gm.result import UNBOUNDED
from gm.run.float64 import Float64
from gm.run.nudge import Perturbation
from gm.run.runner import RealPass
from gm.run.trace.prints import Prints, prints_of
from gm.tensors.kinds import widened_to

_MOST_OFF = 0.01  # an output that float32 gets no better is noise, as is a gradient that is zero but for rounding


def in_own_dtypes(passes: Passes, run: RealPass, unit: float) -> tuple[Fault | None, float]:
    """The first output that rounds worse than eager code's, and the smallest change that would.

    Decisions cannot be replayed inside a graph. At TF32, which a compiler may use for products that eager code makes in
    float32, only the output check is left.
    """
    float64 = passes.float64(run.flags).run()
    if run.flags.precision == "tf32":
        return None, UNBOUNDED
    eager = passes.runner.again(run.flags, device=passes.device)
    exact, may_tip = _judged(float64.outputs, has_ties=True), float64.decisions.can_move_values
    return worse_rounding(run.outputs, eager, exact, unit, may_round_more=False, may_tip=may_tip)


def in_float32(passes: Passes, run: RealPass) -> Fault | None:
    """The first output of a float32 copy that rounds worse than eager code's. Raises `Unavailable` if none runs."""
    float64 = passes.float64(run.flags)
    exact = _judged(float64.in_float32(), has_ties=bool(float64.run().decisions.taken))
    outputs = functools.partial(passes.changed, STRICT, functools.partial(widened_to, torch.float32))
    eager = {place: fetched([error_of(*pair)])[0] for place, (_, *pair) in pairs(outputs(compiled=False), exact)}
    for place, (output, own, wide) in pairs(outputs(compiled=True), exact):
        if place in eager and eager[place].rms < _MOST_OFF:
            (error,), limit = fetched([error_of(own, wide)]), COMPILED_COPY.limit(eager[place])
            if error.over(limit) > 1:
                return Fault("compiled", output.site, error, limit, output.path)
    return None


def course_fault(passes: Passes, run: RealPass, float64: Float64) -> Fault | None:
    """The first step of a compiled run that leaves its course."""

    def eager(move: Perturbation | None) -> Prints:
        flags = run.flags
        return prints_of(passes.moved(flags, move) if move else passes.runner.again(flags, device=passes.device))

    for found in off_course([prints_of(run.outputs)], prints_of(float64.run().outputs), eager, float64.held)[0]:
        assert found.limit is not None
        return Fault.by_rms("compiled", found.site, found.ratio * found.limit, found.limit, found.path)
    return None


def _judged(exact: Outputs, *, has_ties: bool) -> Outputs:
    """A large backward pass always has a tied decision, and the later steps of a run drift."""
    kept = (output for output in exact if not output.site.step and not (has_ties and output.is_beside))
    return Outputs(exact.layout, {output.path: output for output in kept})
