"""`structure`: paths, shapes or dtypes differ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gm.diagnosis.investigation import Explanation, Investigation
from gm.result import Difference
from gm.run.trace.prints import StepOutputs


def find(investigation: Investigation) -> Explanation | None:
    found, outputs, then = (
        finding_in(investigation.differences),
        investigation.run.outputs,
        investigation.golden.record.steps,
    )
    if found and then and isinstance(outputs, StepOutputs) and (now := outputs.steps()) and now.count != then.count:
        return replace(found, summary=f"The run takes {now.count} steps in place of {then.count}.")
    return found


def finding_in(differences: Sequence[Difference]) -> Explanation | None:
    first = next((difference for difference in differences if difference.kind == "structure"), None)
    return (
        Explanation("structure", first.path, f"The result has another form: {first.path} {first.detail}.")
        if first
        else None
    )
