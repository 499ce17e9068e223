"""A run's failure: its first step that differs, the phase of that step, and the module or parameter."""

from __future__ import annotations

from dataclasses import replace

from gm.diagnosis import accuracy
from gm.diagnosis.investigation import Finding, Investigation, experiment_of
from gm.diagnosis.localise import locate
from gm.environment.detect import CPU
from gm.names import output_name, step_of
from gm.result import Experiment
from gm.run.blame import Unavailable
from gm.run.steps.progress import FirstSteps
from gm.schema import Phase
from gm.steps.passes import StepFloat64
from gm.steps.reference import Departure, check_steps
from gm.steps.verdict import StepVerdict


def find(investigation: Investigation) -> Finding | None:
    """What the deep checks have found comes before any experiment on the real values, since those drift."""
    deep = investigation.deep
    if not isinstance(deep, StepVerdict) or not deep.failed:
        return None
    if "reference" in deep.checks:
        investigation.note(experiment_of("float64", deep.differences))
    if deep.differences:
        return _in_float64(investigation, deep.departure) if deep.departure else None
    if fault := deep.rounding:
        return Finding("precision", fault.where or "output", fault.problem)
    return accuracy.find(replace(investigation, differences=[]))


def moment_of(investigation: Investigation) -> tuple[int | None, Phase | None]:
    """The step and the phase at which a run fails, whatever the cause. Only the deep checks can tell the phase."""
    deep = investigation.deep
    if isinstance(deep, StepVerdict) and deep.moment:
        return deep.moment
    steps = [step for each in investigation.differences if (step := step_of(each.path)) is not None]
    return min(steps) if steps and investigation.runner.yields else None, None


def _in_float64(investigation: Investigation, departure: Departure) -> Finding:
    where, module, what = _place(investigation, departure)
    first = f"The run is as it was up to step {departure.step}, where {what}."
    if departure.step == 0:
        first = f"In step 0, {what}."
    is_elsewhere = investigation.on_cpu and investigation.float64.run().way.device != CPU
    if is_elsewhere and _on_the_cpu(investigation).outcome == "pass":
        fault = f"The fault is on this {investigation.key.backend} device's path: in float64 it passes on the CPU."
        return Finding("backend", where, f"{fault} {first}", module)
    return Finding("model", where, f"From the same start, the code computes something else. {first}", module)


def _place(investigation: Investigation, departure: Departure) -> tuple[str, str | None, str]:
    """`where`, the module, and a clause that says what differs."""
    column, parts, deep = departure.column, investigation.runner.parts, investigation.deep
    assert deep is not None
    if column is None:
        path = deep.differences[0].path
        return path, None, f"{output_name(path)} differs, although no module's output, gradient or weight does"
    if column.kind == "input":
        module: str | None = parts.label(column.name)
        return module or column.name, module, f"the input of {module} differs, by the code before that call"
    traced = _traced(investigation) if departure.step == 0 and column.kind != "update" and not column.round else None
    if column.kind == "output":
        module = traced or parts.label(column.name)
        return module or column.name, module, f"the first module that differs is {module}"
    owner = column.name.rpartition(".")[0]
    module = parts.label(owner) if owner in parts.modules() else None
    if column.kind == "update":
        return column.name, module, f"{column.name} is updated otherwise, from the same outputs and gradients"
    if traced and traced != parts.label("" if "" in parts.roots else None):
        return traced, traced, f"the backward pass first differs in {traced}, and so does the gradient of {column.name}"
    return column.name, module, f"the gradient of {column.name} differs, although no module's output does"


def _traced(investigation: Investigation) -> str | None:
    float64 = investigation.float64
    return locate(
        investigation, investigation.expected.reference, lambda within: float64.again([FirstSteps(1), *within])
    )


def _on_the_cpu(investigation: Investigation) -> Experiment:
    assert investigation.expected.reference is not None
    try:
        found = check_steps(
            StepFloat64(investigation.runner, CPU, investigation.float64.autocast), investigation.expected.reference
        )
    except Unavailable as error:
        return investigation.note(Experiment("CPU float64", "unavailable", str(error)))
    return investigation.note(experiment_of("CPU float64", found.differences))
