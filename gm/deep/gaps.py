"""The gap between a result and its reference, which is a measurement of the golden.

Some code rounds on purpose, as by adding a huge constant. Twins skip that, so a change of it shows only in the gap.
"""

from __future__ import annotations

from dataclasses import dataclass

from gm.compare.comparators.base import tensors_of
from gm.compare.differences import metrics_of
from gm.compare.expectation import Expectation
from gm.compare.outputs import Outputs, stored_outputs
from gm.deep.errors import MASK, error_at_most, is_judged
from gm.deep.passes import DeepPasses
from gm.deep.reference import tipped_in
from gm.run.runner import Run

_FEW = 16  # elements: the gap of fewer is luck
# Of the RMS. Rounding took the sweep's outputs at most 1.1% from float64 at tf32 and fp16, and 8.1% at bf16.
_NO_ROUNDING = {False: 0.01, True: 0.15}  # by whether the model computes with fewer bits than float32
_MARGIN = 3  # times: other kernels change a gap by a factor of 2 at most


@dataclass(frozen=True)
class GapFault:
    path: str
    now: float
    recorded: float


def gap_fault(passes: DeepPasses, run: Run, expected: Expectation) -> GapFault | None:
    """The first output whose gap rounding does not explain, now or in the golden, and is not about what it was."""
    golden, reference, metrics = expected.golden, expected.reference, metrics_of(run.outputs)
    precision = golden.record.key.precision
    if reference is None or precision != expected.precision or "blunt" in passes.runner.options.allow:
        return None
    least = _NO_ROUNDING[golden.record.rounds_itself or precision != "fp32"]
    recorded = gaps(stored_outputs(golden, metrics), stored_outputs(reference, metrics))
    for path, now in gaps(run.outputs, passes.float64(run.flags).run().outputs).items():
        low, high = sorted((now, recorded.get(path, now)))
        if high > max(least, _MARGIN * low) and not run.outputs.by_path[path].tolerance:
            replayed = passes.replayed(run.flags)
            is_tied = tipped_in(golden) or (replayed and replayed.tipped)
            return None if is_tied else GapFault(path, now, recorded[path])
    return None


def gaps(real: Outputs, exact: Outputs) -> dict[str, float]:
    """By path, the RMS of the difference as a share of the exact RMS. Outputs that hold masks are left out."""
    found = {}
    for output in real:
        own = tensors_of(output.fields).get("")
        wide = tensors_of(exact.by_path[output.path].fields).get("") if output.path in exact.by_path else None
        if own is None or wide is None or output.gradient or output.comparator.kind != "elementwise":
            continue
        is_paired = is_judged(own) and own.shape == wide.shape and own.numel() >= _FEW
        if is_paired and (wide.is_complex() or wide.min() > MASK) and wide.any():
            found[output.path] = float(error_at_most(own, wide)[0])
    return found
