"""What a pass is worth: the smallest change that would have failed, and why that is large if it is."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import msgspec

from gm.compare.comparators.sketch import Sketch
from gm.compare.expectation import Expectation
from gm.compare.outputs import ODDS, Outputs
from gm.remedies import NO_ODDS, SKETCHED, Bluntness, bluntness, other_branch
from gm.result import BLUNT, Result

if TYPE_CHECKING:
    from gm.deep.verdict import DeepVerdict

Shallow = Literal["values", "switched off"]  # why no change of the result would meet the deep checks


def with_worth(
    result: Result, outputs: Outputs, expected: Expectation, deep: DeepVerdict | None, shallow: Shallow | None
) -> Result:
    gaps = deep.gaps if deep else {}
    slack = None if shallow or "reference" in gaps else deep.slack if deep else 1.0
    seen = expected.least_seen(outputs, slack)
    result = msgspec.structs.replace(result, sees=seen)
    if "operators" in gaps:
        result = result.warned(f"Not every operator and module could be checked: {gaps['operators']}.")
    if deep and deep.branching:
        result = result.warned(other_branch(deep.branching))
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
    elif expected.reference is None or "reference" in gaps:
        why = "format 1" if record.format == 1 else "no reference"
    warning = bluntness(seen, why, gaps.get("reference") or record.unavailable.get("reference", ""))
    is_sketched = any("projections" in output.fields for output in outputs if output.comparator.kind == Sketch.kind)
    return result.warned(warning + SKETCHED * is_sketched)
