"""The deep checks of one golden against another, as far as they can be made without running a model."""

from __future__ import annotations

from collections.abc import Sequence

from gm.compare.outputs import Outputs
from gm.judge.departure import stored_departure
from gm.judge.ties import may_be_a_tie, may_be_drift, tipped_in
from gm.judge.verdict import DeepVerdict
from gm.key import Precision
from gm.result import Difference
from gm.schema import Golden


def stored_verdict(
    new: Golden, old: Golden, outputs: Outputs, precision: Precision, differences: Sequence[Difference]
) -> DeepVerdict:
    """Both have a reference. `outputs` are the new one's, and `differences` those of their output check."""
    mine, theirs = new.reference, old.reference
    assert mine is not None and theirs is not None
    is_alike = new.record.key.backend == old.record.key.backend  # autocast differs between kinds of device
    shared = {*new.record.precisions} & {*old.record.precisions} if is_alike else {new.record.key.precision}
    for each in ("fp32", *sorted(shared & {*mine.record.under, *theirs.record.under})):
        if found := stored_departure(mine.under(each), theirs.under(each), outputs):
            return DeepVerdict(("reference",), found)
    if new.record.steps and old.record.steps:
        return DeepVerdict(("reference",), drifts=may_be_drift(differences))
    tie = tipped_in(new) or tipped_in(old)
    return DeepVerdict(("reference",), tie=tie if tie and may_be_a_tie(outputs, old, precision, differences) else None)
