"""References without twins, which were made by handing the model float64 tensors. Some then computed otherwise."""

from __future__ import annotations

from gm.compare.differences import metrics_of
from gm.compare.expectation import Expectation
from gm.compare.outputs import stored_outputs
from gm.environment.flags import Flags
from gm.judge.departure import departure
from gm.judge.gaps import gaps
from gm.judge.passes import Passes
from gm.judge.ties import tipped_in
from gm.run.blame import Unavailable
from gm.run.float64 import Float64
from gm.run.runner import RealPass

_NO_ROUNDING = 1e-3  # of the RMS: a stored result that is closer to its reference is that function's
_CLEARLY = 4  # times: other kernels change a result's distance from float64 by a factor of 2 at most


def is_of_other_dtypes(float64: Float64, expected: Expectation, slack: float) -> bool:
    """For such a reference, which the model has just failed: whether its dtypes are the reason.

    They are if it reads bits or rounds to float8, or if it passes without its 16-bit code.
    """
    reference = expected.reference
    if reference is None or reference.record.has_twins:
        return False
    try:
        return float64.run().decisions.depend_on_dtypes or not departure(float64.in_float32(), reference, slack)
    except Unavailable:
        return False


def is_far_from_its_golden(passes: Passes, run: RealPass, expected: Expectation) -> bool:
    """Whether such a reference is further from the stored result than the model's own rounding explains."""
    source = expected.source
    if source is None or source.reference is None or source.reference.record.has_twins:
        return False
    if source.record.steps or tipped_in(source):  # drift or a tie may be the reason
        return False
    metrics, flags = metrics_of(run.outputs), Flags.of(source.record.key.precision)
    real = stored_outputs(source, metrics)
    far = {
        path: gap for path, gap in gaps(real, stored_outputs(source.reference, metrics)).items() if gap > _NO_ROUNDING
    }
    if not far:
        return False
    exact = passes.float64(flags).run().outputs
    now = [*gaps(real, exact).items(), *(gaps(run.outputs, exact).items() if run.flags == flags else ())]
    return any(far.get(path, 0.0) > _CLEARLY * gap for path, gap in now)
