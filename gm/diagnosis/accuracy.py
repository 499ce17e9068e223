"""`backend`: an operator, or a kernel in a module, is unsound. `precision`: a module's code has lost accuracy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gm.compare.outputs import Outputs
from gm.deep.compiled import CompiledFault
from gm.deep.gaps import GapFault
from gm.deep.modules import OUTSIDE, ModuleFault
from gm.deep.operators import OperatorFault, Screen
from gm.deep.verdict import DeepVerdict, by_the_operators
from gm.diagnosis.backend import cured_by_a_switch
from gm.diagnosis.investigation import Finding, Investigation
from gm.diagnosis.switches import Switch
from gm.names import output_name
from gm.run.runner import Context, Runner
from gm.schema import RelativeError


def find(investigation: Investigation) -> Finding | None:
    deep, runner = investigation.deep, investigation.runner
    if deep and deep.operator:
        found = operator_finding(runner, deep.operator)
    elif deep and deep.module:
        found = _module_finding(runner, deep.module)
    elif deep and deep.gap:
        return _gap_finding(deep.gap)
    else:
        return compiled_finding(deep.compiled) if deep and deep.compiled else None
    cure = cured_by_a_switch(investigation) if investigation.differences else None
    if cure is None or not _is_sound_without(investigation, cure):
        return found
    where, summary = " in ".join(filter(None, [cure.name, found.module])), f"It passes with `{cure.code}`."
    lead = found.summary if found.cause == "backend" else f"The fault is on this device's path, in {found.where}."
    return replace(found, cause="backend", where=where, summary=f"{lead} {summary}", switch=cure.name)


def _is_sound_without(investigation: Investigation, switch: Switch) -> bool:
    """Another kernel can also pass the output check by luck, as when it tips a tie back."""

    def run(within: Sequence[Context]) -> Outputs:
        return investigation.runner.again(investigation.run.flags, within=[switch.off(), *within])

    examination = investigation.passes.examine(run, investigation.run.flags, Screen())
    verdict = by_the_operators(DeepVerdict(), examination, investigation.expected)
    return not verdict.failed and not verdict.unavailable


def operator_finding(runner: Runner, fault: OperatorFault) -> Finding:
    module = runner.parts.label(fault.call.module)
    place = " in ".join(filter(None, [fault.operator, module]))
    summary = f"{place} is unsound on this device: given the same inputs, {_how_far(fault.error, fault.limit)}."
    return Finding("backend", module or fault.operator, summary, module, operator=fault.operator)


def compiled_finding(fault: CompiledFault) -> Finding:
    how_far = _how_far(fault.error, fault.limit)
    summary = f"The compiled code is unsound, and the eager code is not: for {output_name(fault.path)}, {how_far}."
    return Finding("backend", "torch.compile", summary)


def _gap_finding(fault: GapFault) -> Finding:
    moved = f"{output_name(fault.path)} is {fault.now:.2g} of its size from float64, and was {fault.recorded:.2g}"
    hint = "Look for a change in code that relies on rounding, such as adding a huge constant or a mask."
    return Finding("precision", fault.path, f"The code rounds otherwise than it did: {moved}. {hint}")


def _module_finding(runner: Runner, fault: ModuleFault) -> Finding:
    module = None if fault.module == OUTSIDE else runner.parts.label(fault.module)
    code, how_far = (
        f"The module {module}" if module else "The code outside the modules",
        _how_far(fault.error, fault.limit),
    )
    if fault.is_opaque:
        unseen = "It runs a kernel that is no operator."
        summary = f"{code} is unsound on this device: given the same inputs, {how_far}. {unseen}"
        return Finding("backend", module or "output", summary, module)
    hint = "Look for a new cast to fewer bits, or a difference of nearly equal values."
    return Finding("precision", module or "output", f"{code} has lost accuracy: {how_far}. {hint}", module)


def _how_far(error: RelativeError, limit: RelativeError) -> str:
    if error.rms / limit.rms >= error.worst / limit.worst:
        return f"its result is {error.rms:.2g} of its size from float64 (limit {limit.rms:.2g})"
    return f"its worst element is {error.worst:.2g} of its size from float64 (limit {limit.worst:.2g})"
