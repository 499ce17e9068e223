"""`inconclusive`: a check that was due could not run, and no other has failed."""

from __future__ import annotations

from gm.diagnosis.investigation import Finding, Investigation
from gm.outcome import decide


def find(investigation: Investigation) -> Finding | None:
    deep = investigation.deep
    if deep is None or decide(deep.outcomes(investigation.differences)) != "inconclusive":
        return None
    check, why = next(iter(deep.gaps.items()))
    return Finding("inconclusive", check, f"The {check.removesuffix('s')} check could not be made: {why.rstrip('.')}.")
