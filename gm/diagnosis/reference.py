"""`model`: in float64 the code computes something else. `backend`: it does so only on this device, or at 16 bits."""

from __future__ import annotations

import functools
from dataclasses import replace

from gm.compare.differences import is_identical
from gm.diagnosis.fingerprints import with_the_same
from gm.diagnosis.investigation import Explanation, Investigation, experiment_of
from gm.diagnosis.localise import first_module, locate_in
from gm.diagnosis.steps import first_in_a_run
from gm.environment.detect import CPU
from gm.judge.departure import departure
from gm.judge.ties import tipped_in
from gm.result import Experiment
from gm.run.blame import Unavailable
from gm.schema import SCORES
from gm.tensors.kinds import SIXTEEN_BITS

_WORTH_A_COPY = 50_000_000  # parameters: 200 MB in float32, for an experiment that only chooses between two causes


def find(investigation: Investigation) -> Explanation | None:
    deep, stored, float64 = investigation.deep, investigation.expected.reference, investigation.float64
    if deep is None or stored is None or "reference" not in deep.checks:
        return None
    investigation.note(experiment_of("float64", deep.differences))
    if not deep.departure:
        return None
    is_elsewhere = investigation.on_cpu and float64.run().way.device != CPU
    on_cpu, start = _on_the_cpu(investigation, deep.slack) if is_elsewhere else None, deep.departure.start
    traced = functools.partial(_traced, investigation)
    found = first_in_a_run(investigation, deep.departure, start, traced) if start else _in_a_pass(investigation)
    where, module, first = found.where, found.module, found.summary
    if not investigation.differences and all(each.site.role in SCORES for each in deep.differences):
        first += " The result is the same, and only the values that it was chosen by differ."
    if tie := tipped_in(stored):
        first += f" The golden rests on a tie, at {tie}: code that only breaks it the other way fails too."
    if not start and _passes_in_float32(investigation, deep.slack):
        fault = "The fault is in code that runs only at 16 bits: without those it passes."
        return Explanation("backend", where, f"{fault} {first}", module)
    if on_cpu and on_cpu.outcome == "pass":
        fault = f"The fault is on this {investigation.key.backend} device's path: in float64 it passes on the CPU."
        return Explanation("backend", where, f"{fault} {first}", module)
    shown = "it fails on the CPU too" if on_cpu and on_cpu.outcome == "fail" else "the code computes something else"
    if modules := sorted(investigation.runner.parts.label(name) or "The model" for name in float64.run().coarse):
        first += f" {modules[0]} runs a 16-bit kernel that gm cannot see, and other rounding in that fails too."
    if not stored.record.has_twins and not start and is_identical(investigation.run.outputs, investigation.golden):
        first += " If no code has changed, the stored reference, which an earlier gm made, never was its function."
    if start:
        summary = first + " It fails on the CPU too." * bool(on_cpu and on_cpu.outcome == "fail")
    else:
        summary = f"{with_the_same(investigation)}, {shown}. {first}"
    return replace(found, where=where or deep.differences[0].path, summary=summary)


def _in_a_pass(investigation: Investigation) -> Explanation:
    assert investigation.deep is not None
    module, sites = _traced(investigation), [each.site for each in investigation.deep.differences]
    if module is None and all(site.role == "gradient" for site in sites):  # no trace holds a parameter's gradient
        module = investigation.owner_of(sites[0].name)
    return Explanation("model", module, first_module(investigation, module), module)


def _traced(investigation: Investigation) -> str | None:
    return locate_in(investigation, investigation.expected.reference, investigation.float64.trace)


def _on_the_cpu(investigation: Investigation, slack: float) -> Experiment:
    assert investigation.expected.reference is not None
    try:
        found = departure(investigation.float64.on_the_cpu().run().outputs, investigation.expected.reference, slack)
    except Unavailable as error:
        return investigation.note(Experiment("CPU float64", "unavailable", str(error)))
    return investigation.note(experiment_of("CPU float64", found.differences if found else []))


def _passes_in_float32(investigation: Investigation, slack: float) -> bool:
    runner, source = investigation.runner, investigation.expected.source
    assert source and source.reference
    tensors = (*runner.parts.state().values(), *runner.inputs.tensors().values())
    has_16_bits = investigation.run.flags.autocast or any(tensor.dtype in SIXTEEN_BITS for tensor in tensors)
    if not has_16_bits or sum(tensor.numel() for tensor in tensors) > _WORTH_A_COPY:
        return False
    try:
        return not departure(investigation.float64.in_float32(), source.reference, slack)
    except Unavailable:
        return False
