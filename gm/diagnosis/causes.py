"""The order in which causes are tried. A new cause is one more file and one more line here."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gm.compare.differences import failures
from gm.diagnosis import backend, fingerprints, nondeterministic, precision, random, stateful, structure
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


WITHOUT_RUNS: tuple[Callable[[Investigation], Finding | None], ...] = (stateful.probe, random.probe)
PROBES: tuple[Callable[[Investigation], Finding | None], ...] = (
    structure.probe,
    fingerprints.weights,
    fingerprints.inputs,
    stateful.probe,
    random.probe,
    nondeterministic.probe,
    _too_tight,
    precision.probe,
    backend.probe,
)


def diagnose(investigation: Investigation) -> Diagnosis:
    """A run whose outputs pass is only asked whether it changed state or drew random numbers."""
    before = investigation.runner.passes
    found = next(
        filter(None, (probe(investigation) for probe in (PROBES if investigation.differences else WITHOUT_RUNS))), None
    )
    if found is None and not investigation.differences:
        return conclude(investigation, None, investigation.runner.passes - before)
    return conclude(investigation, found or _NO_EVIDENCE, investigation.runner.passes - before)


def conclude(investigation: Investigation, finding: Finding | None, passes: int) -> Diagnosis:
    return Diagnosis(
        cause=finding.cause if finding else None,
        where=finding.where if finding else None,
        summary=finding.summary if finding else "Every output is within its limit.",
        probes=tuple(investigation.probes),
        layers=tuple(investigation.layers),
        passes=passes,
    )


def diagnose_values(differences: Sequence[Difference], advice: str) -> Diagnosis:
    """With no model to run again, only a change of structure can be shown."""
    found = structure.finding_in(differences) or Finding("unknown", None, f"gm saw only the values. {advice}")
    return Diagnosis(cause=found.cause, where=found.where, summary=found.summary)
