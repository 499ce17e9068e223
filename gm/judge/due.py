"""When the deep checks are due.

A blunt output check, which a 0.1% change of a row, column or channel could pass, calls for them even if the bits are
equal, and so do scores, which only a reference holds. Two things make them needless all the same:

- The key and the digest are the golden's. Compiled models, sparse tensors and kernels that gm cannot see have no
  digest, and a harmless refactor changes it.
- A float32 pass is itself within a sharp limit of the reference, on any machine. Its scores have to be so too. Training
  never qualifies: float32 weights round away much of an update.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from gm.compare.comparators.folded import dilution_of
from gm.compare.comparators.pixels import Pixels
from gm.compare.differences import is_identical, metrics_of
from gm.compare.expectation import Expectation
from gm.compare.outputs import Outputs, stored_outputs
from gm.compare.recorded import restricted
from gm.compare.sharpness import sees
from gm.judge.departure import departure, reference_failures
from gm.judge.passes import Passes
from gm.key import Key
from gm.result import BLUNT, Difference
from gm.run.runner import RealPass
from gm.run.trace.prints import StepOutputs
from gm.schema import SCORES, Golden

_SHARP = BLUNT / 10  # where a model amplifies errors more, only the operator check stays sharp


def needs_deep(outputs: Outputs, expected: Expectation, differences: Sequence[Difference]) -> bool:
    """Whether the output check fails, is blunt, or has passed a change that the reference would see.

    Equal bits settle only a sharp check: rounding to 16 bits, or to an integer, erases a small change.
    """
    reference, golden = expected.reference, expected.golden
    if reference is None and not expected.accuracies:
        return False
    if differences or expected.has_scores:
        return True
    if isinstance(outputs, StepOutputs):  # its result says little of its gradients and weights
        is_coarse = expected.precision != "fp32" or golden.record.rounds_itself
        return (is_coarse and reference is not None) or not is_unchanged(outputs, golden)
    if _is_blunt(outputs, expected):
        return True
    return reference is not None and not is_identical(outputs, golden) and bool(reference_failures(outputs, reference))


def _is_blunt(outputs: Outputs, expected: Expectation) -> bool:
    """By the measured limit. A wider tolerance asks for no more, and a tighter one undoes no rounding."""
    measured = sees(expected.golden, expected.precision, outputs.without_tolerance())
    blunt = [output for output in outputs if measured.get(output.path, 0) > BLUNT]
    if not blunt or not all(output.tolerance for output in blunt):
        return bool(blunt)
    own = sees(expected.golden, expected.precision, outputs)
    return any(own[output.path] <= measured[output.path] for output in blunt)


def is_as_recorded(passes: Passes, run: RealPass, expected: Expectation, key: Key) -> bool:
    """Whether the pass is, operator by operator and bit for bit, the one that was checked deeply at the recording."""
    record = expected.golden.record
    if record.digest is None or record.key != key or passes.runner.reach.is_compiled:
        return False
    outputs, golden = run.outputs, expected.golden  # no operator need read what a run's last step leaves in a weight
    is_equal = is_unchanged(outputs, golden) if isinstance(outputs, StepOutputs) else is_identical(outputs, golden)
    is_same = is_equal and passes.digest(run.flags) == record.digest
    return is_same and not passes.runner.has_compiled_code


def is_unchanged(outputs: StepOutputs, golden: Golden) -> bool:
    """Whether all that a run yields, and all its gradients and weights, are bit for bit the golden's."""
    steps = golden.record.steps
    return steps is not None and steps.digest == outputs.prints.digest and is_identical(outputs, golden)


def float32_suffices(passes: Passes, outputs: Outputs, expected: Expectation) -> bool:
    """For a result that passes the output check. It takes one real pass.

    The golden's own result has to be as exact, or it may be of code that rounds on purpose.
    """
    golden, reference = expected.golden, expected.reference
    if reference is None or passes.runner.reach.is_compiled or not _is_sharp_in_float32(outputs, expected, reference):
        return False
    if reference_failures(stored_outputs(golden, metrics_of(outputs)), _without_scores(outputs, reference)):
        return False
    # A pass that gm follows leaves compiled code out.
    scores = passes.scores_in_float32(with_picks=reference.record.has("picks"))
    return not (scores is None or passes.runner.has_compiled_code or departure(scores.added_to(outputs), reference))


def _without_scores(outputs: Outputs, reference: Golden) -> Golden:
    return restricted(outputs, reference, lambda _, site: site.role not in SCORES)[1]


def _is_sharp_in_float32(outputs: Outputs, expected: Expectation, reference: Golden) -> bool:
    """Whether the reference, set against this very result, would show a small change in all that it holds."""
    record, steps = expected.golden.record, reference.record.steps
    if {expected.precision, record.key.precision} != {"fp32"} or record.rounds_itself:
        return False
    if isinstance(outputs, StepOutputs):
        if steps is None or steps.held_from or steps.lost_at:
            return False
        if any(each.is_weight for each in (*steps.columns, *outputs.prints.columns)):
            return False
    if any(isinstance(output.comparator, Pixels) for output in outputs):  # only float64 has them before their rounding
        return False
    seen = sees(reference, "fp32", outputs.without_tolerance(), ignore_faint=True)
    scores = (each for each in stored_outputs(reference, metrics_of(outputs)) if each.site.role in SCORES)
    room = dict.fromkeys(outputs.by_path, 1.0) | {each.path: dilution_of(each.fields) for each in scores}
    return all(seen.get(path, math.inf) <= _SHARP * times for path, times in room.items())
