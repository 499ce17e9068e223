"""`structure`: paths, shapes or dtypes differ."""

from __future__ import annotations

from collections.abc import Sequence

from gm.diagnosis.investigation import Explanation, Investigation
from gm.result import Difference


def find(investigation: Investigation) -> Explanation | None:
    return finding_in(investigation.differences)


def finding_in(differences: Sequence[Difference]) -> Explanation | None:
    first = next((difference for difference in differences if difference.kind == "structure"), None)
    return (
        Explanation("structure", first.path, f"The result has another form: {first.path} {first.detail}.")
        if first
        else None
    )
