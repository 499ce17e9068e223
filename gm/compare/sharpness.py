"""What a pass is worth: the smallest change that would have failed."""

from __future__ import annotations

from gm.compare.differences import limit_for, metrics_of
from gm.compare.outputs import Output, Outputs, stored_outputs
from gm.compare.recorded import as_recorded
from gm.key import Precision
from gm.schema import Golden, Limit


def least_failing(output: Output, limit: Limit, *, ignore_faint: bool) -> float:
    if limit.sees is not None:
        return limit.sees
    return float(f"{output.comparator.sees(output.fields, limit, ignore_faint=ignore_faint):.3g}")


def sees(golden: Golden, precision: Precision, outputs: Outputs, *, ignore_faint: bool = False) -> dict[str, float]:
    """By output path, the smallest relative change of a whole row, column or channel that fails, for the worst one.

    It is 0 for an exact output, and `UNBOUNDED` where some change of any size would pass. `outputs` brings the user's
    tolerances and comparators. `ignore_faint` leaves out slices that are far smaller than the others.
    """
    found, own = {}, as_recorded(outputs, golden)
    for expected in stored_outputs(golden, metrics_of(outputs)):
        limit = limit_for(own.by_path.get(expected.path, expected), expected, precision)
        found[expected.path] = least_failing(expected, limit, ignore_faint=ignore_faint)
    whole = (o.path for o in outputs if o.path not in own.by_path and not o.is_beside)  # lists that it has by item
    return found | {path: max((found[item] for item in found.keys() - outputs.by_path), default=0.0) for path in whole}
