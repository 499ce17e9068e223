"""The order in which causes are tried. A new cause is one more file and one more line here."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import msgspec

from gm.compare.differences import failures, masked_by
from gm.diagnosis import (
    accuracy,
    backend,
    draws,
    fingerprints,
    impurity,
    inconclusive,
    kernels,
    nondeterministic,
    precision,
    reference,
    structure,
)
from gm.diagnosis.investigation import Explanation, Investigation
from gm.judge.faults import KernelFault, OperatorFault
from gm.result import Diagnosis, Difference
from gm.schema import Phase

_AT_THE_START = ("weights", "inputs")  # these causes come before any step
_NO_EVIDENCE = Explanation("unknown", None, "The probes that would tell the model from the device could not run.")


def _too_tight(investigation: Investigation) -> Explanation | None:
    """A user's tolerance below the rounding noise fails everywhere, and no re-run can say more than that."""
    outputs = investigation.run.outputs
    if not any(output.tolerance for output in outputs):
        return None
    if failures(outputs.without_tolerance(), investigation.golden, investigation.key.precision):
        return None
    summary = "The difference is within the measured rounding noise, and your tolerance is tighter than that."
    return Explanation("unknown", None, summary)


Find = Callable[[Investigation], Explanation | None]


def _if_outputs_differ(find: Find) -> Find:
    return lambda investigation: find(investigation) if investigation.differences else None


def _if_outputs_tell(find: Find) -> Find:
    return lambda investigation: None if investigation.has_drifted else _if_outputs_differ(find)(investigation)


CAUSES: tuple[Find, ...] = (
    inconclusive.find,
    kernels.find,
    fingerprints.dtypes,
    structure.find,
    fingerprints.weights,
    fingerprints.inputs,
    impurity.find,
    _if_outputs_differ(draws.find),
    _if_outputs_tell(nondeterministic.find),
    reference.find,
    _if_outputs_tell(precision.set_by_the_model),
    accuracy.find,
    _too_tight,
    precision.find,
    backend.find,
)


def diagnose(investigation: Investigation) -> Diagnosis:
    """The cause of a failed check."""
    before = investigation.runner.passes
    found = next(filter(None, (find(investigation) for find in CAUSES)), _NO_EVIDENCE)
    call = investigation.call
    if found.cause == "model" and found.module is None and call and call.is_before and call.number > 1:
        found = dataclasses.replace(found, where=str(call))
    diagnosis = diagnosis_of(investigation, found, investigation.runner.passes - before)
    mask = _mask_over(investigation) if found.cause in ("model", "backend", "precision") else None
    if mask is None:
        return diagnosis
    padding = f"Only positions that the input {mask} marks with 0 differ, and those hold whatever the kernel likes."
    return msgspec.structs.replace(diagnosis, mask=mask, summary=f"{diagnosis.summary} {padding}")


def diagnose_impurity(investigation: Investigation) -> Diagnosis:
    """For a run that is only asked whether it changed state or drew random numbers."""
    before = investigation.runner.passes
    return diagnosis_of(investigation, impurity.find(investigation), investigation.runner.passes - before)


def _mask_over(investigation: Investigation) -> str | None:
    """The input that marks every failing position as padding."""
    inputs, deep, stored = investigation.runner.inputs.tensors(), investigation.deep, investigation.expected.reference
    if deep and deep.differences and stored:
        return masked_by(investigation.float64.run().outputs, stored, "fp32", inputs)
    return masked_by(investigation.run.outputs, investigation.golden, investigation.key.precision, inputs)


def diagnosis_of(investigation: Investigation, finding: Explanation | None, passes: int) -> Diagnosis:
    step, phase = _moment_of(investigation) if finding and finding.cause not in _AT_THE_START else (None, None)
    return Diagnosis(
        step=step,
        phase=finding.phase or phase if finding else None,
        first=finding.first if finding else None,
        cause=finding.cause if finding else None,
        where=finding.where if finding else None,
        summary=finding.summary if finding else "Every output is within its limit.",
        probes=tuple(investigation.probes),
        layers=tuple(investigation.layers),
        passes=passes,
        module=finding.module if finding else None,
        module_class=_class_of(investigation, finding.module) if finding and finding.module else None,
        switch=finding.switch if finding else None,
        operator=finding.operator if finding else None,
        other_draws=finding is not None and finding.other_draws,
    )


def _moment_of(investigation: Investigation) -> tuple[int | None, Phase | None]:
    """The step and the phase at which a run fails, whatever the cause. Only the deep checks can tell the phase."""
    site = investigation.deep.site if investigation.deep else None
    if site and investigation.runner.is_run:
        return site.step or 0, site.phase
    if site and investigation.deep and isinstance(investigation.deep.fault, (KernelFault, OperatorFault)):
        return None, site.phase
    return min((each.site.step for each in investigation.differences if each.site.step is not None), default=None), None


def _class_of(investigation: Investigation, label: str) -> str:
    """A model's root has no name, so its label is its class already."""
    module = investigation.runner.parts.modules().get(label)
    return label if module is None else type(module).__name__


def diagnose_values(differences: Sequence[Difference], advice: str) -> Diagnosis:
    """With no model to run again, only a change of structure can be shown."""
    found = structure.finding_in(differences) or Explanation("unknown", None, f"gm saw only the values. {advice}")
    return Diagnosis(cause=found.cause, where=found.where, summary=found.summary)
