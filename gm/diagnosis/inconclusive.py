"""`inconclusive`: a check that was due could not run, and no other has failed."""

from __future__ import annotations

from gm.diagnosis.investigation import Explanation, Investigation
from gm.outcome import decide


def find(investigation: Investigation) -> Explanation | None:
    deep = investigation.deep
    if deep is None or decide(deep.outcomes(investigation.differences)) != "inconclusive":
        return None
    return Explanation(
        "inconclusive", None, f"A deep check could not be made: {next(iter(deep.unavailable.values())).rstrip('.')}."
    )
