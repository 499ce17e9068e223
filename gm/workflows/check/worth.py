"""What a pass is worth: the smallest change that would have failed, and why that is large if it is."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import msgspec

from gm.compare.comparators.sketch import Sketch
from gm.compare.expectation import Expectation
from gm.compare.outputs import ODDS, Outputs, is_beside
from gm.remedies import NO_ODDS, SKETCHED, Bluntness, bluntness
from gm.result import BLUNT, UNBOUNDED, Result

if TYPE_CHECKING:
    from gm.deep.verdict import DeepVerdict

Shallow = Literal["values", "switched off"]  # why no change of the result would meet the deep checks


def with_worth(
    result: Result, outputs: Outputs, expected: Expectation, deep: DeepVerdict | None, shallow: Shallow | None
) -> Result:
    slack = None if shallow else deep.slack if deep else 1.0
    seen, kernels = expected.least_seen(outputs, slack), deep.kernels if deep else {}
    kernel = max(kernels, key=kernels.__getitem__, default=None)
    through_kernel = _seen_through(kernels[kernel], outputs, expected) if kernel else 0.0
    result = msgspec.structs.replace(result, sees=float(f"{max(seen, through_kernel):.2g}") or None)
    if kernel and through_kernel > max(seen, BLUNT):
        return result.warned(bluntness(through_kernel, "kernel", kernel))
    recorded = (output.path for output in expected.golden.record.outputs)
    if any(output.path.endswith(ODDS) for output in outputs) and not any(path.endswith(ODDS) for path in recorded):
        result = result.warned(NO_ODDS)
    if seen <= BLUNT:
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


def _seen_through(least: float, outputs: Outputs, expected: Expectation) -> float:
    """`least` is for a kernel's forward pass. Its backward pass may meet only the output check."""
    by_output = expected.least_seen(outputs, None) or UNBOUNDED
    has_gradients = any(output.gradient and not is_beside(output.path) for output in outputs)
    return by_output if has_gradients else min(least, by_output)
