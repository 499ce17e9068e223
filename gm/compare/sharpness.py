"""What a pass is worth: the smallest change that would have failed."""

from __future__ import annotations

from gm.compare.differences import limit_for, metrics_of
from gm.compare.outputs import Outputs, stored_outputs
from gm.key import Precision
from gm.schema import Golden


def sees(golden: Golden, precision: Precision, outputs: Outputs, *, ignore_faint: bool = False) -> dict[str, float]:
    """By output path, the smallest relative change of a whole row, column or channel that fails, for the worst one.

    It is 0 for an exact output, and `UNBOUNDED` where some change of any size would pass. `outputs` brings the user's
    tolerances and comparators. `ignore_faint` leaves out slices that are far smaller than the others.
    """
    found = {}
    for expected in stored_outputs(golden, metrics_of(outputs)):
        limit = limit_for(outputs.by_path.get(expected.path, expected), expected, precision)
        found[expected.path] = expected.comparator.sees(expected.fields, limit, ignore_faint=ignore_faint)
    return found
