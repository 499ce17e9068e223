"""`backend`: a kernel disagrees with its formula, or a compiled region with its graph."""

from __future__ import annotations

from gm.diagnosis.investigation import Explanation, Investigation
from gm.judge.faults import KernelFault
from gm.result import UNBOUNDED
from gm.run.runner import Runner


def find(investigation: Investigation) -> Explanation | None:
    """Each call was judged from its own arguments, so this holds whatever else has changed."""
    fault = investigation.deep.fault if investigation.deep else None
    return finding_of(investigation.runner, fault) if isinstance(fault, KernelFault) and not fault.is_region else None


def finding_of(runner: Runner, fault: KernelFault) -> Explanation:
    what = f"in step {fault.site.step}, " * bool(fault.site.step) + _what(fault)
    if fault.is_region:
        summary = f"The compiled code is unsound, and the eager code is not: in {fault.operator}, {what}."
        return Explanation("backend", "torch.compile", summary)
    module = runner.parts.label(fault.site.module)
    place = " in ".join(filter(None, [fault.operator, module]))
    problem = "has changed since the golden" if fault.kind == "shift" else "disagrees with its formula"
    summary = f"The kernel {place} {problem}: {what}."
    return Explanation("backend", module or fault.operator, summary, module, operator=fault.operator)


def _what(fault: KernelFault) -> str:
    error, limit, part = fault.error, fault.limit, fault.part
    who = "its backward pass" if fault.site.is_backward else "it"
    match fault.kind:
        case "overwrite":
            return f"{who} overwrites {part}, and the formula does not"
        case "read":
            return f"{who} overwrites {part}, which other code goes on to use"
        case "gain" | "shift":
            line = f"{fault.line.kind} {fault.line.number} of " if fault.line else ""
            return f"{line}{part} has a scale error of {100 * error.rms:.3g}% (limit {100 * limit.rms:.3g}%)"
    if error.worst > UNBOUNDED**0.25:
        return f"{part} holds NaN, infinity or unwritten memory, or has lost a mask"
    if error.rms * limit.worst >= error.worst * limit.rms:
        return f"{part} is {error.rms:.2g} of its size from float64 (limit {limit.rms:.2g})"
    return f"the worst element of {part} is {error.worst:.2g} of its size from float64 (limit {limit.worst:.2g})"
