"""What a pass is worth: the smallest change that would have failed, and why that is large if it is."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import msgspec

from gm.compare.comparators.sketch import Sketch
from gm.compare.expectation import Expectation
from gm.compare.outputs import Outputs
from gm.remedies import (
    NO_GAPS,
    NO_ODDS,
    NO_STEPS,
    ONLY_YIELDS,
    OTHER_SCORES,
    SKETCHED,
    Bluntness,
    bluntness,
    lost_steps,
    other_evaluations,
)
from gm.result import BLUNT, UNBOUNDED, Result

if TYPE_CHECKING:
    from gm.judge.verdict import DeepVerdict

Shallow = Literal["values", "switched off"]  # why no change of the result would meet the deep checks


def with_worth(
    result: Result, outputs: Outputs, expected: Expectation, deep: DeepVerdict | None, shallow: Shallow | None
) -> Result:
    result = result.warned(*_left_out(outputs, expected, shallow))
    if unlike := outputs.unlike(expected.golden.record.steps):
        result = result.warned(other_evaluations(unlike))
    if deep and deep.rewritten:
        return result.warned(OTHER_SCORES)
    slack = None if shallow else deep.slack if deep else 1.0
    seen, kernels = expected.least_seen(outputs, slack), deep.kernels if deep else {}
    kernel = max(kernels, key=kernels.__getitem__, default=None)
    through_kernel = _seen_through(kernels[kernel], outputs, expected) if kernel else 0.0
    declared, by_formula = max((deep.formulas if deep else {}).items(), key=lambda item: item[1], default=("", 0.0))
    by_formula = by_formula and min(by_formula, expected.least_seen(outputs, None) or UNBOUNDED)
    least = None if expected.is_decided_outside else float(f"{max(seen, through_kernel, by_formula):.2g}")
    result = msgspec.structs.replace(result, sees=least or None)
    if by_formula > max(seen, through_kernel, BLUNT):
        is_measured = declared in expected.kernels_on(result.key.backend if result.key else "")
        return result.warned(bluntness(by_formula, "formula" if is_measured else "unmeasured", declared))
    if kernel and through_kernel > max(seen, BLUNT):
        is_chosen = kernels[kernel] == UNBOUNDED and not expected.least_seen(outputs, None)
        return result.warned(bluntness(through_kernel, "chosen" if is_chosen else "kernel", kernel))
    if any(output.site.role == "odds" for output in outputs) and not expected.golden.record.has("odds"):
        result = result.warned(NO_ODDS)
    if seen <= BLUNT or expected.least_seen(outputs, slack, by_class=False) <= BLUNT:
        return result
    record = (expected.baseline or expected.golden).record
    why: Bluntness = shallow or "noisy"
    if any(output.tolerance for output in outputs) and expected.least_seen(outputs.without_tolerance(), slack) < seen:
        why = "tolerance"
    elif record.origin != "run" or shallow == "values":
        why = "values" if shallow == "values" else "imported"
    elif expected.reference is None:
        why = "no reference" if record.has_twins else "earlier format"
    elif slack == UNBOUNDED:
        why = "autocast"
    warning = bluntness(seen, why, record.unavailable.get("reference", ""))
    is_sketched = any("projections" in output.fields for output in outputs if output.comparator.kind == Sketch.kind)
    return result.warned(warning + SKETCHED * is_sketched)


def _left_out(outputs: Outputs, expected: Expectation, shallow: Shallow | None) -> list[str]:
    """Warnings of what the check of a run does not look at."""
    if not outputs.is_run:
        return []

    from gm.judge.due import is_unchanged  # values alone do without these packages
    from gm.run.trace.prints import StepOutputs

    assert isinstance(outputs, StepOutputs)
    if expected.golden.record.steps is None and outputs.returns:
        return [NO_STEPS]
    steps = expected.reference.record.steps if expected.reference else None
    is_followed = steps is not None and (not shallow or is_unchanged(outputs, expected.golden))
    if not is_followed and outputs.prints.of_kind("update").any():
        return [ONLY_YIELDS]
    if steps and steps.lost_at:
        return [lost_steps(steps.lost_at)]
    has_gaps = any("forward" in each.phases for each in expected.accuracies)
    return [NO_GAPS] if steps and not has_gaps and not is_unchanged(outputs, expected.golden) else []


def _seen_through(least: float, outputs: Outputs, expected: Expectation) -> float:
    """`least` is for a kernel's forward pass. Its backward pass may meet only the output check."""
    by_output = expected.least_seen(outputs, None) or UNBOUNDED
    has_gradients = any(output.site.role == "gradient" for output in outputs)
    return by_output if has_gradients else min(least, by_output)
