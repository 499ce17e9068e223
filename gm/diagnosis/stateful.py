"""`stateful`: a buffer or a parameter changed during the forward pass."""

from __future__ import annotations

from gm.diagnosis.investigation import Finding, Investigation
from gm.result import Experiment

_NAMES_SHOWN = 3


def probe(investigation: Investigation) -> Finding | None:
    changed = investigation.run.changed
    if not changed or "stateful" in investigation.runner.options.allow:
        return None
    investigation.note(Experiment("state", "fail", f"{len(changed)} changed during the forward pass"))
    return Finding("stateful", changed[0], describe(changed))


def describe(changed: list[str]) -> str:
    more = f" and {len(changed) - _NAMES_SHOWN} more" if len(changed) > _NAMES_SHOWN else ""
    return f"The forward pass changes {', '.join(changed[:_NAMES_SHOWN])}{more}, so a call depends on earlier ones."
