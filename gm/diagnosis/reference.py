"""`model`: in float64 the code computes something else. `backend`: it does so only on this device."""

from __future__ import annotations

from gm.compare.differences import is_identical
from gm.deep.reference import reference_failures, tipped_in
from gm.diagnosis.fingerprints import with_the_same
from gm.diagnosis.investigation import Finding, Investigation, experiment_of
from gm.diagnosis.localise import first_module, locate_in
from gm.environment.detect import CPU
from gm.result import Experiment
from gm.run.blame import Unavailable
from gm.run.float64 import Float64
from gm.tensors.kinds import SIXTEEN_BITS

_WORTH_A_COPY = 50_000_000  # parameters: 200 MB in float32, for an experiment that only chooses between two causes


def find(investigation: Investigation) -> Finding | None:
    deep, stored, float64 = investigation.deep, investigation.expected.reference, investigation.float64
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
    if _passes_in_float32(investigation, deep.slack):
        fault = "The fault is in code that runs only at 16 bits: without those it passes."
        return Finding("backend", module, f"{fault} {first}", module)
    if on_cpu and on_cpu.outcome == "pass":
        fault = f"The fault is on this {investigation.key.backend} device's path: in float64 it passes on the CPU."
        return Finding("backend", module, f"{fault} {first}", module)
    shown = "it fails on the CPU too" if on_cpu and on_cpu.outcome == "fail" else "the code computes something else"
    if modules := sorted(investigation.runner.parts.label(name) or "The model" for name in float64.run().coarse):
        first += f" {modules[0]} runs a 16-bit kernel that gm cannot see, and other rounding in that fails too."
    if not stored.record.has_twins and is_identical(investigation.run.outputs, investigation.golden):
        first += " If no code has changed, the stored reference, which an earlier gm made, never was its function."
    where = module or deep.differences[0].path
    return Finding("model", where, f"{with_the_same(investigation)}, {shown}. {first}", module)


def _on_the_cpu(investigation: Investigation, slack: float) -> Experiment:
    assert investigation.expected.reference is not None
    try:
        outputs = Float64(investigation.runner, CPU, investigation.float64.autocast).run().outputs
    except Unavailable as error:
        return investigation.note(Experiment("CPU float64", "unavailable", str(error)))
    found = reference_failures(outputs, investigation.expected.reference, slack)
    return investigation.note(experiment_of("CPU float64", found))


def _passes_in_float32(investigation: Investigation, slack: float) -> bool:
    runner, source = investigation.runner, investigation.expected.source
    assert source and source.reference
    tensors = (*runner.parts.state().values(), *runner.inputs.tensors().values())
    has_16_bits = investigation.run.flags.autocast or any(tensor.dtype in SIXTEEN_BITS for tensor in tensors)
    if not has_16_bits or sum(tensor.numel() for tensor in tensors) > _WORTH_A_COPY:
        return False
    try:
        return not reference_failures(investigation.float64.in_float32(), source.reference, slack)
    except Unavailable:
        return False


def _owner_of(investigation: Investigation, parameter: str) -> str | None:
    """Where only the gradients of parameters differ, no trace shows it, and their own module is at fault."""
    parts, owner = investigation.runner.parts, parameter.rpartition(".")[0]
    return parts.label(owner) if parameter in parts.state() and owner in parts.modules() else None
