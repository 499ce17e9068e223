"""The reference check: the model in float64 here, against its float64 result in a golden."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from gm.compare.differences import failures, metrics_of
from gm.compare.expectation import Expectation
from gm.compare.outputs import Outputs, stored_outputs
from gm.environment.detect import CPU
from gm.key import Precision
from gm.result import UNBOUNDED, Difference
from gm.run.blame import Unavailable
from gm.run.decisions import Replay
from gm.run.float64 import Float64, Float64Run
from gm.run.nudge import LAST_BIT, Nudge
from gm.run.runner import Runner
from gm.schema import Golden
from gm.tensors.fingerprint import change, fingerprints, is_noise
from gm.tensors.kinds import SIXTEEN_BITS

FLOAT32_SLACK = 4.0  # a long sum in float32 is off by about this many times what the last bits of its terms explain
# Of a weight's norm. The limit covers 1e-6 if that is spread evenly, but a tipped rounding is all in one element.
_COVERED_CHANGE = 2e-7
_TIE_NUDGE = 3 * LAST_BIT  # enough to undo another last bit, and a fifth of the limit
_TIE_TRIES = 4  # each both ways: they find two or three tied decisions as they were more often than not


@dataclass(frozen=True)
class ReferenceVerdict:
    differences: list[Difference]
    slack: float  # the limit was this many times the stored one
    tie: str | None = None  # the decision that explains why it is not the stored result


def reference_failures(outputs: Outputs, reference: Golden, slack: float = 1.0) -> list[Difference]:
    """A user's tolerance can only widen this limit: one below it speaks of the real pass."""
    found = failures(outputs.without_tolerance(), reference, "fp32", check_dtypes=False)
    if found and any(output.tolerance for output in outputs):
        over = {difference.path for difference in failures(outputs, reference, "fp32", check_dtypes=False)}
        found = [difference for difference in found if difference.path in over]
    return [msgspec.structs.replace(each, check="reference") for each in found if each.ratio > slack]


def slack_of(run: Float64Run, reference: Golden) -> float:
    return FLOAT32_SLACK if run.in_float32 or run.unseen or reference.record.unavailable else 1.0


def reference_for(float64: Float64, expected: Expectation) -> Golden:
    """A model that has to run in float32, without autocast, computes what it does at fp32."""
    assert expected.source and expected.source.reference
    return expected.source.reference.under("fp32" if float64.run().way.in_float32 else expected.precision)


def check_reference(float64: Float64, expected: Expectation) -> ReferenceVerdict:
    """Raises `Unavailable` if the model does not run with twins."""
    reference, run, golden = reference_for(float64, expected), float64.run(), expected.source
    assert golden is not None
    slack = slack_of(run, reference)
    found = reference_failures(run.outputs, reference, slack)
    if found and expected.on_another_cpu and (rounded := _tipped_weights(float64.runner, golden)) > slack:
        found, slack = reference_failures(run.outputs, reference, rounded), rounded
    tie = tipped_in(reference) if found else None
    if tie and _is_reached_otherwise(float64, reference, slack):
        return ReferenceVerdict([], slack, tie)
    if found and _follows_another_autocast(float64, golden, expected.precision, slack):
        return ReferenceVerdict([], UNBOUNDED)
    return ReferenceVerdict(found, slack)


def stored_failures(new: Golden, old: Golden, outputs: Outputs) -> list[Difference]:
    """How the references of two goldens disagree. `outputs` are the new one's, and bring the user's options."""
    assert new.reference is not None and old.reference is not None
    own = {output.path: output for output in stored_outputs(new.reference, metrics_of(outputs))}
    tolerances = {output.path: output.tolerance for output in outputs}
    stored = Outputs(new.reference.record.layout, {p: replace(o, tolerance=tolerances.get(p)) for p, o in own.items()})
    slack = FLOAT32_SLACK if new.reference.record.unavailable or old.reference.record.unavailable else 1.0
    return reference_failures(stored, old.reference, slack)


def may_be_a_tie(outputs: Outputs, golden: Golden, precision: Precision, found: Sequence[Difference]) -> bool:
    """A tie explains neither another dtype, nor a difference that the user's own tolerance rules out."""
    values_alone = failures(outputs, golden, precision, check_dtypes=False)
    return values_alone == list(found) and not any(difference.source == "user" for difference in found)


def tipped_in(golden: Golden) -> str | None:
    """The first decision of a golden's run that fell otherwise than in float64. For a reference: that nearly did."""
    accuracy = golden.record.accuracy.get(golden.record.key.precision)
    if accuracy is None and golden.record.origin == "run" and golden.record.format == 1:
        return "the golden's own run"  # which did not say
    return accuracy.tipped if accuracy else None


def _is_reached_otherwise(float64: Float64, reference: Golden, slack: float) -> bool:
    """Whether the same code gives the reference with the CPU's decisions, or with weights moved by their last bits."""
    with contextlib.suppress(Unavailable):
        if float64.run().way.device != CPU:
            on_cpu = Float64(float64.runner, CPU, float64.autocast).run()
            if not reference_failures(float64.again([Replay(on_cpu.decisions)]), reference, slack):
                return True
    nudges = (Nudge(sample, sign * _TIE_NUDGE) for sample in range(_TIE_TRIES) for sign in (1, -1))
    return any(not reference_failures(float64.again(nudge=nudge), reference, slack) for nudge in nudges)


def _follows_another_autocast(float64: Float64, golden: Golden, precision: Precision, slack: float) -> bool:
    """Each kind of device keeps other operators in float32, and a model that looks at dtypes then computes otherwise.

    That is the only change if the model is as it was under the CPU's autocast, and as it was here without any.
    """
    reference, device = golden.reference, float64.run().way.device
    if reference is None or precision not in reference.record.under:
        return False
    if golden.record.key.backend != "cpu" or device == CPU:
        return False
    passes = Float64(float64.runner, CPU, float64.autocast), Float64(float64.runner, device)
    pairs = zip(passes, (reference.under(precision), reference), strict=True)
    return not any(reference_failures(each.run().outputs, stored, slack) for each, stored in pairs)


def _tipped_weights(runner: Runner, golden: Golden) -> float:
    """The slack for 16-bit weights that were rounded from float32 ones whose last bits differ between CPUs."""
    runner.rewind()
    stored = dict(zip(golden.record.weights, golden.tensors.get("weights", ()), strict=False))
    short = {name: t for name, t in runner.parts.state().items() if t.dtype in SIXTEEN_BITS and name in stored}
    moved = {name: change(row, stored[name]) for name, row in zip(short, fingerprints(short), strict=True)}
    if not all(is_noise(amount, short[name]) for name, amount in moved.items()):
        return 0.0
    return math.hypot(*moved.values()) / _COVERED_CHANGE
