"""`backend`: an operator, or a kernel in a module, is unsound. `precision`: a module's code has lost accuracy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gm.compare.outputs import Outputs
from gm.diagnosis import kernels
from gm.diagnosis.backend import cured_by_a_switch
from gm.diagnosis.investigation import Explanation, Investigation
from gm.diagnosis.switches import Switch
from gm.judge.faults import AnyFault, Fault, KernelFault, OperatorFault
from gm.judge.operators import Screen
from gm.judge.shadow import SKIPPED
from gm.judge.verdict import DeepVerdict, by_the_operators
from gm.names import output_name
from gm.run.runner import Context, Runner
from gm.schema import RelativeError

_NEW_CAST = "Look for a new cast to fewer bits"


def find(investigation: Investigation) -> Explanation | None:
    fault = investigation.deep.fault if investigation.deep else None
    if fault is None:
        return None
    found = finding_of(investigation.runner, fault)
    is_of_a_kernel = isinstance(fault, OperatorFault) or fault.kind in ("module", "kernel")
    may_be_cured = is_of_a_kernel and investigation.differences and not investigation.has_drifted
    cure = cured_by_a_switch(investigation) if may_be_cured else None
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


def finding_of(runner: Runner, fault: AnyFault) -> Explanation:
    if isinstance(fault, KernelFault):
        return kernels.finding_of(runner, fault)
    module, how_far = runner.parts.label(fault.site.module), _how_far(fault.error, fault.limit)
    if isinstance(fault, OperatorFault):
        place = " in ".join(filter(None, [fault.operator, module]))
        summary = f"{place} is unsound on this device: given the same inputs, {how_far}."
        return Explanation("backend", module or fault.operator, summary, module, operator=fault.operator)
    code, name = f"The module {module}" if module else "The code outside the modules", output_name(fault.path)
    match fault.kind:
        case "kernel":
            unseen = "It runs a kernel that is no operator."
            summary = f"{code} is unsound on this device: given the same inputs, {how_far}. {unseen}"
            return Explanation("backend", module or "output", summary, module)
        case "compiled":
            summary = f"The compiled code is unsound, and the eager code is not: for {name}, {how_far}."
            return Explanation("backend", "torch.compile", summary)
        case "whole":
            found = f"Each call of a kernel agrees with its formula, and the model does not: for {name}, {how_far}."
            hint = "a workspace that calls share, a write beyond a tensor, or a backward pass that is differentiated"
            return Explanation("backend", fault.path, f"{found} Look for {hint}.")
        case "gap":
            moved = f"{name} is {fault.error.rms:.2g} of its size from float64, and was {fault.limit.rms:.2g}"
            hint = "Look for a change in code that relies on rounding, such as adding a huge constant or a mask."
            return Explanation("precision", fault.path, f"The code rounds otherwise than it did: {moved}. {hint}")
        case "overflow":
            return Explanation("precision", fault.path, f"{fault.path} holds NaN or infinity, and does not in float64.")
        case "step" if fault.site.phase != "forward":
            return _in_a_step(runner, fault)
    hint = f"{_NEW_CAST}, or a difference of nearly equal values."
    return Explanation("precision", module or "output", f"{code} has lost accuracy: {how_far}. {hint}", module)


def _in_a_step(runner: Runner, fault: Fault) -> Explanation:
    name, step, error = fault.site.name, fault.site.step, fault.error.rms
    off = f"{error:.2g} of its size from" if error < 1 else "far from"
    if name == SKIPPED:
        what = f"By step {step}, gradients have overflowed {error:.0f} times (limit {int(fault.limit.rms)})"
        return Explanation(
            "precision", "GradScaler", f"{what}, and such steps are skipped. Look at how the scale is lowered."
        )
    if fault.site.role == "result":
        what = f"A tensor that the run keeps or yields has lost accuracy: in step {step}, it is {off} float64"
        hint = f"{_NEW_CAST} in an average, a sum or the optimizer's state."
    elif fault.site.phase == "backward":
        what = f"The backward pass of step {step} has lost accuracy: the gradient is {off} float64"
        hint = f"{name} has the largest error. {_NEW_CAST}, or for values that 16 bits cannot hold."
    else:
        what = f"The updates have lost accuracy: after step {step}, {name} is {off} where exact ones would take it"
        hint = f"{_NEW_CAST} in the weights, their master copies, the gradients or the optimizer's state."
    limit = f" (limit {fault.limit.rms:.2g})" * bool(fault.limit.rms)
    return Explanation("precision", name, f"{what}{limit}. {hint}", runner.parts.label(runner.parts.owner_of(name)))


def _how_far(error: RelativeError, limit: RelativeError) -> str:
    if error.rms * limit.worst >= error.worst * limit.rms:
        return f"its result is {error.rms:.2g} of its size from float64 (limit {limit.rms:.2g})"
    return f"its worst element is {error.worst:.2g} of its size from float64 (limit {limit.worst:.2g})"
