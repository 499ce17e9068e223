"""`backend`: the model passes on the CPU, so the fault is on this device's path. `model`: it fails there too."""

from __future__ import annotations

import contextlib
import functools

from gm.diagnosis.fingerprints import with_the_same
from gm.diagnosis.investigation import Explanation, Investigation, passes_clearly
from gm.diagnosis.localise import first_module, locate_at_fp32
from gm.diagnosis.switches import SWITCHES, Switch
from gm.environment.detect import CPU
from gm.judge.operators import unsound_operators
from gm.result import Experiment
from gm.run.blame import Unavailable
from gm.run.compiler import graphs_compiled
from gm.run.float64 import Float64


def find(investigation: Investigation) -> Explanation | None:
    on_cpu = investigation.runner.device.type == "cpu"
    is_same_function = investigation.deep is not None and investigation.deep.is_same_function
    references = [] if is_same_function else _on_the_cpu(investigation)
    is_sound = is_same_function or any(passes_clearly(reference, investigation.differences) for reference in references)
    # Where the CPU is the device, or cannot run the model, only a switch can show a faulty path.
    cure = cured_by_a_switch(investigation) if is_sound or on_cpu or investigation.on_cpu is None else None
    if cure is not None:
        return _backend(investigation, cure)
    if _only_compiled(investigation):
        return Explanation(
            "backend", "torch.compile", "It passes when run eagerly, so the fault is in the compiled code."
        )
    if is_sound and not (on_cpu and investigation.same_machine):
        return _backend(investigation, None)
    if is_sound or any(reference.outcome == "fail" for reference in references) or investigation.same_machine:
        return _model(investigation, is_sound)
    return None


def _on_the_cpu(investigation: Investigation) -> list[Experiment]:
    runner, on_cpu = investigation.runner, investigation.on_cpu
    if on_cpu is None:
        return [investigation.note(Experiment("CPU", "unavailable", "the model runs only on a GPU"))]
    exact = investigation.attempt("CPU float64", lambda: Float64(runner, CPU).run().outputs, on_cpu)
    if exact.outcome == "pass" or (runner.device.type == "cpu" and exact.outcome == "fail"):
        return [exact]
    return [exact, investigation.attempt("CPU fp32", lambda: runner.again(device=CPU), on_cpu)]


def cured_by_a_switch(investigation: Investigation) -> Switch | None:
    for switch in (switch for switch in SWITCHES if switch.applies(investigation)):
        without = functools.partial(investigation.runner.again, investigation.run.flags, within=[switch.off()])
        if passes_clearly(
            investigation.attempt(f"without {switch.name}", without, kind="switch"), investigation.differences
        ):
            return None if _only_compiled(investigation) else switch
    return None


def _only_compiled(investigation: Investigation) -> bool:
    """Every probe runs eagerly, so a fault of the compiler would make any switch look like a cure."""
    if not graphs_compiled():
        return False
    eager = next((probe for probe in investigation.probes if probe.name == "eager"), None)
    return passes_clearly(
        eager or investigation.attempt("eager", lambda: investigation.runner.again(investigation.run.flags)),
        investigation.differences,
    )


def _backend(investigation: Investigation, cure: Switch | None) -> Explanation:
    runner, operator = investigation.runner, None
    module = locate_at_fp32(investigation, runner.device, investigation.strict)
    if module is None:  # a trace takes torch off the fused path
        with contextlib.suppress(Unavailable):
            for fault in unsound_operators(runner, investigation.run.flags, exact_on_cpu=True)[:1]:
                module, operator = runner.parts.label(fault.call.module), fault.operator
    text = f"The fault is on this {investigation.key.backend} device's path" + f", first in module {module}" * bool(
        module
    )
    if cure is None:
        summary = f"{text}: in float64, or on the CPU, it passes. No switch cures it."
        return Explanation("backend", module, summary, module, None, operator)
    where = " in ".join(filter(None, [cure.name, module]))
    return Explanation("backend", where, f"{text}. It passes with `{cure.code}`.", module, cure.name, operator)


def _model(investigation: Investigation, passes_in_float64: bool) -> Explanation:
    if investigation.golden.record.origin == "imported":
        summary = "The golden was imported, so gm cannot tell whether the code, the weights or the inputs differ."
        return Explanation(
            "unknown", None, f"{summary} If it was made under TF32 or autocast, import it with --precision."
        )
    golden = investigation.on_cpu or investigation.strict
    module = locate_at_fp32(investigation, CPU if investigation.on_cpu else investigation.runner.device, golden)
    first = first_module(investigation, module)
    if investigation.deep and investigation.deep.is_same_function:
        module = None if investigation.golden.record.rounds_itself else module  # 16-bit noise hides where it starts
        place = f" It starts in {module}." if module else " No single module is over its limit."
        summary = f"It is the same function in float64, so the code has lost accuracy.{place}"
        return Explanation("precision", module or investigation.differences[0].path, summary, module)
    if passes_in_float64:
        return Explanation("model", module, f"The code lost accuracy: only in float64 does it still pass. {first}")
    shown = (
        "it fails on the CPU too"
        if investigation.on_cpu and investigation.runner.device.type != "cpu"
        else "the code computes something else"
    )
    return Explanation(
        "model", module or investigation.differences[0].path, f"{with_the_same(investigation)}, {shown}. {first}"
    )
