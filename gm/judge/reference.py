"""The reference check: the model in float64 here, against its float64 result in a golden."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gm.compare.expectation import Expectation
from gm.compare.recorded import restricted
from gm.environment.detect import CPU
from gm.environment.flags import Flags
from gm.judge.departure import FLOAT32_SLACK, Departure, departure
from gm.judge.passes import Passes
from gm.judge.rewritten import rewritten_scores
from gm.judge.ties import without_ties
from gm.key import Precision
from gm.result import UNBOUNDED
from gm.run.float64 import Float64
from gm.run.runner import Runner
from gm.schema import SCORES, Golden
from gm.tensors.fingerprint import change, fingerprints, is_noise
from gm.tensors.kinds import SIXTEEN_BITS

# Of a weight's norm. The limit covers 1e-6 if that is spread evenly, but a tipped rounding is all in one element.
_COVERED_CHANGE = 2e-7


@dataclass(frozen=True)
class ReferenceVerdict:
    departure: Departure | None
    slack: float  # the limit was this many times the stored one
    tie: str | None = None  # the decision that explains why it is not the stored result
    rewritten: Departure | None = None  # of scores that were left out, since a refactor explains it


def float64_for(passes: Passes, flags: Flags, expected: Expectation) -> Float64:
    """The passes that are made as the reference was."""
    return passes.float64(flags, expected.reference.record.held if expected.reference else None)


def check_reference(float64: Float64, expected: Expectation) -> ReferenceVerdict:
    """Raises `Unavailable` if the model does not run with twins."""
    run, golden = float64.run(), expected.source
    assert golden and golden.reference
    # A model that has to run in float32, without autocast, computes what it does at fp32.
    reference = golden.reference.under("fp32" if run.way.in_float32 else expected.precision)
    slack = FLOAT32_SLACK if run.in_float32 or run.unseen or reference.record.unavailable else 1.0
    found, tie = departure(run.outputs, reference, slack), None
    if found and expected.on_another_cpu and (rounded := _tipped_weights(float64.runner, golden)) > slack:
        found, slack = departure(run.outputs, reference, rounded), rounded
    rewritten = None
    is_of_scores = found is not None and any(each.site.role in SCORES for each in found.differences)
    if is_of_scores and (excused := rewritten_scores(float64, reference, slack)):
        reference = restricted(run.outputs, reference, lambda path, _: path not in excused)[1]
        rewritten, found = found, departure(run.outputs, reference, slack)
    if found:
        found, tie = without_ties(float64, reference, slack, found)
    if found and _follows_another_autocast(float64, golden, expected.precision, slack):
        return ReferenceVerdict(None, UNBOUNDED)
    return ReferenceVerdict(found, slack, tie, rewritten)


def _follows_another_autocast(float64: Float64, golden: Golden, precision: Precision, slack: float) -> bool:
    """Each kind of device keeps other operators in float32, and a model that looks at dtypes then computes otherwise.

    That is the only change if the model is as it was under the CPU's autocast, and as it was here without any.
    """
    reference, device = golden.reference, float64.run().way.device
    if reference is None or precision not in reference.record.under:
        return False
    if golden.record.key.backend != "cpu" or device == CPU:
        return False
    passes = float64.on_the_cpu(), Float64(float64.runner, device, None, reference.record.held)
    pairs = zip(passes, (reference.under(precision), reference), strict=True)
    return not any(departure(each.run().outputs, stored, slack) for each, stored in pairs)


def _tipped_weights(runner: Runner, golden: Golden) -> float:
    """The slack for 16-bit weights that were rounded from float32 ones whose last bits differ between CPUs."""
    runner.rewind()
    stored = dict(zip(golden.record.weights, golden.tensors.get("weights", ()), strict=False))
    short = {name: t for name, t in runner.parts.state().items() if t.dtype in SIXTEEN_BITS and name in stored}
    moved = {name: change(row, stored[name]) for name, row in zip(short, fingerprints(short), strict=True)}
    if not all(is_noise(amount, short[name]) for name, amount in moved.items()):
        return 0.0
    return math.hypot(*moved.values()) / _COVERED_CHANGE
