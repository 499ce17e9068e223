"""The order in which causes are tried. A new cause is one more file and one more line here."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gm.compare.differences import failures
from gm.diagnosis import backend, fingerprints, impurity, nondeterministic, precision, structure
from gm.diagnosis.investigation import Finding, Investigation
from gm.result import Diagnosis, Difference

_NO_EVIDENCE = Finding("unknown", None, "The probes that would tell the model from the device could not run.")


def _too_tight(investigation: Investigation) -> Finding | None:
    """A user's tolerance below the rounding noise fails everywhere, and no re-run can say more than that."""
    outputs = investigation.run.outputs
    if not any(output.tolerance for output in outputs):
        return None
    if failures(outputs.without_tolerance(), investigation.golden, investigation.key.precision):
        return None
    summary = "The difference is within the measured rounding noise, and your tolerance is tighter than that."
    return Finding("unknown", None, summary)


CAUSES: tuple[Callable[[Investigation], Finding | None], ...] = (
    structure.find,
    fingerprints.weights,
    fingerprints.inputs,
    impurity.find,
    nondeterministic.find,
    _too_tight,
    precision.find,
    backend.find,
)


def diagnose(investigation: Investigation) -> Diagnosis:
    """A run whose outputs pass is only asked whether it changed state or drew random numbers."""
    before = investigation.runner.passes
    causes = CAUSES if investigation.differences else (impurity.find,)
    found = next(filter(None, (find(investigation) for find in causes)), None)
    if found is None and not investigation.differences:
        return diagnosis_of(investigation, None, investigation.runner.passes - before)
    return diagnosis_of(investigation, found or _NO_EVIDENCE, investigation.runner.passes - before)


def diagnosis_of(investigation: Investigation, finding: Finding | None, passes: int) -> Diagnosis:
    return Diagnosis(
        cause=finding.cause if finding else None,
        where=finding.where if finding else None,
        summary=finding.summary if finding else "Every output is within its limit.",
        probes=tuple(investigation.probes),
        layers=tuple(investigation.layers),
        passes=passes,
        module=finding.module if finding else None,
        switch=finding.switch if finding else None,
        operator=finding.operator if finding else None,
    )


def diagnose_values(differences: Sequence[Difference], advice: str) -> Diagnosis:
    """With no model to run again, only a change of structure can be shown."""
    found = structure.finding_in(differences) or Finding("unknown", None, f"gm saw only the values. {advice}")
    return Diagnosis(cause=found.cause, where=found.where, summary=found.summary)
