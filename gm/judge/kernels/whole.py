"""The whole model with its kernels, against the same with their formulas.

Each call may agree while the model does not: calls may share a workspace, a kernel may write beyond its tensors, and a
backward pass may be differentiated again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from gm.compare.outputs import Outputs
from gm.judge.errors import FEW, error_at_most
from gm.judge.faults import Fault
from gm.judge.passes import Passes
from gm.judge.rounding import pairs
from gm.limits import WHOLE_BY_LUCK, WHOLE_MODEL, Rule
from gm.run.blame import Unavailable
from gm.run.decisions import Replay
from gm.run.runner import RealPass
from gm.run.steps.progress import FirstSteps
from gm.run.trace.prints import StepOutputs, lined_up, prints_of, size_of
from gm.schema import Site

_NOISE = 0.1  # an output that the formulas get no better is mostly rounding, as is a gradient that should be zero


def fault_in_the_whole(passes: Passes, run: RealPass) -> Fault | None:
    """It raises `Unavailable` if the model does not run with its formulas. A kernel's decision cannot be replayed."""
    runner = passes.runner
    if not run.kernels or passes.kernels(run.flags).may_tip or runner.has_compiled_code:
        return None
    try:
        replayed = passes.replayed(run.flags)
        exact = replayed.outputs if replayed else passes.float64(run.flags).run().outputs
    except Unavailable:  # without a reference, the case is refused or has waived that
        return None
    doubted = {place: error for place, error, rule in _errors(run.outputs, exact) if rule.floor() < error < math.inf}
    if not doubted:
        return None
    alike = FirstSteps(1) if runner.is_run else Replay(passes.examination(run.flags).decisions.taken)
    with runner.kernels.by_formulas():
        plain = runner.again(run.flags, device=passes.device, within=[alike])
    for place, trusted, rule in _errors(plain, exact):
        if place in doubted and trusted < _NOISE and doubted[place] > rule.limit(trusted):
            return Fault.by_rms("whole", place[0], doubted[place], rule.limit(trusted), place[1])
    return None


def _errors(real: Outputs, exact: Outputs) -> Iterator[tuple[tuple[Site, str], float, Rule]]:
    """Of a run, only the first step, with its gradients as one."""
    for _, (output, own, wide) in pairs(real, exact):
        if not output.site.step and wide.ne(0).any():
            rule = WHOLE_MODEL if wide.numel() >= FEW and not real.is_run else WHOLE_BY_LUCK
            yield (output.site, output.path), error_at_most(own, wide).rms, rule
    if isinstance(real, StepOutputs):
        prints = prints_of(exact)
        columns = [column for column in prints.columns if column.kind == "gradient"]
        own, wide = (lined_up(each, columns, 1) for each in (real.prints, prints))
        if columns and not real.prints.first_not_finite("gradient"):
            error = size_of(own - wide).norm() / size_of(wide).norm()
            yield (
                (Site(step=0, phase="backward", role="gradient"), "the first step's gradients"),
                float(error),
                WHOLE_BY_LUCK,
            )
