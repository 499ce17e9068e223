"""`model`: in float64 the code computes something else. `backend`: it does so only on this device."""

from __future__ import annotations

from gm.deep.reference import reference_failures, tipped_in
from gm.diagnosis.fingerprints import with_the_same
from gm.diagnosis.investigation import Finding, Investigation, experiment_of
from gm.diagnosis.localise import first_module, locate_in
from gm.environment.detect import CPU
from gm.result import Experiment
from gm.run.float64 import Float64, Unavailable

_WORTH_A_COPY = 50_000_000  # parameters: 400 MB in float64, for an experiment that only chooses between two causes


def find(investigation: Investigation) -> Finding | None:
    deep, stored, float64 = investigation.deep, investigation.expected.reference, investigation.passes.float64
    if deep is None or stored is None or "reference" not in deep.checks:
        return None
    investigation.note(experiment_of("float64", deep.differences))
    if not deep.differences:
        return None
    on_cpu = (
        _on_the_cpu(investigation, deep.slack) if investigation.on_cpu and float64.run().way.device != CPU else None
    )
    module = locate_in(investigation, stored, float64.trace)
    gradients = [each.path for each in deep.differences if each.path.startswith("grad.")]
    if module is None and len(gradients) == len(deep.differences):
        module = _owner_of(investigation, gradients[0].removeprefix("grad."))
    first = first_module(investigation, module)
    if tie := tipped_in(stored):
        first += f" The golden rests on a tie, at {tie}: code that only breaks it the other way fails too."
    if _passes_with_wide_weights(investigation, deep.slack):
        fault = "The fault is in code that runs only for 16-bit weights: with float64 ones it passes."
        return Finding("backend", module, f"{fault} {first}", module)
    if on_cpu and on_cpu.outcome == "pass":
        fault = f"The fault is on this {investigation.key.backend} device's path: in float64 it passes on the CPU."
        return Finding("backend", module, f"{fault} {first}", module)
    shown = "it fails on the CPU too" if on_cpu and on_cpu.outcome == "fail" else "the code computes something else"
    where = module or deep.differences[0].path
    return Finding("model", where, f"{with_the_same(investigation)}, {shown}. {first}", module)


def _on_the_cpu(investigation: Investigation, slack: float) -> Experiment:
    assert investigation.expected.reference is not None
    try:
        outputs = Float64(investigation.runner, CPU).run().outputs
    except Unavailable as error:
        return investigation.note(Experiment("CPU float64", "unavailable", str(error)))
    found = reference_failures(outputs, investigation.expected.reference, slack)
    return investigation.note(experiment_of("CPU float64", found))


def _passes_with_wide_weights(investigation: Investigation, slack: float) -> bool:
    assert investigation.expected.reference is not None
    if sum(tensor.numel() for tensor in investigation.runner.parts.state().values()) > _WORTH_A_COPY:
        return False
    try:
        outputs = investigation.passes.float64.with_wide_weights()
    except Exception:
        return False
    return outputs is not None and not reference_failures(outputs, investigation.expected.reference, slack)


def _owner_of(investigation: Investigation, parameter: str) -> str | None:
    """Where only the gradients of parameters differ, no trace shows it, and their own module is at fault."""
    parts, owner = investigation.runner.parts, parameter.rpartition(".")[0]
    return parts.label(owner) if parameter in parts.state() and owner in parts.modules() else None
