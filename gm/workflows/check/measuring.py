"""Measuring a model for a recording, and refusing a run that no golden may be made of."""

from __future__ import annotations

from dataclasses import dataclass

from gm.compare.outputs import Outputs
from gm.diagnosis import impurity
from gm.environment.detect import CPU
from gm.environment.flags import STRICT
from gm.errors import Refusal
from gm.judge.passes import Passes
from gm.measure.golden import Measurement
from gm.measure.refusals import refusal
from gm.run.blame import Unavailable
from gm.run.runner import RealPass, Runner
from gm.variant import Variant
from gm.workflows.check.model import ModelCheck


@dataclass(frozen=True)
class Measured:
    measurement: Measurement
    outputs: Outputs  # of the pass that the noise is measured around
    is_strict: bool = True  # that pass ran at strict fp32


def measure_here(check: ModelCheck) -> Measured:
    """Measure on the device of the check: at strict fp32, unless the model runs only under autocast."""
    runner, strict = check.runner, check.runs.get(Variant("fp32"))
    if strict is not None:
        return Measured(Measurement(check.passes, "fp32", strict.outputs), strict.outputs)
    try:
        outputs = runner.again(STRICT, compiled=True)
    except Unavailable:
        variant, run = next(iter(check.runs.items()))
        measurement = Measurement(check.passes, variant.precision, run.outputs)
        return Measured(measurement, run.outputs, is_strict=False)
    return Measured(Measurement(check.passes, "fp32", outputs), outputs)


def measure_on_cpu(check: ModelCheck) -> Measured:
    """Measure at strict fp32 on the CPU. It raises `Unavailable` if the model does not run there."""
    passes = check.passes if check.runner.device == CPU else Passes(check.runner, CPU)
    outputs = check.runner.again(STRICT, device=CPU)
    measurement = Measurement(passes, "fp32", outputs)
    require_ran_on(measurement, "cpu")
    return Measured(measurement, outputs)


def require_pure(check: ModelCheck, run: RealPass) -> None:
    if run.impurity and (found := impurity.finding_in(check.runner, run)):
        raise refusal(run.impurity.word, found.where or "output", found.summary)


def require_watchable(runner: Runner) -> None:
    """A golden of such a model might hold this device's own draws, and would have no deep checks."""
    if runner.unwatchable:
        raise refusal("blunt", "output", f"The model fails while gm follows its operators: {runner.unwatchable}.")


def require_ran_on(measurement: Measurement, kind: str) -> None:
    """Refuse to label a golden with a kind of device that did not produce it."""
    used = measurement.ran_on()
    if used is not None and kind != "cpu" and kind not in used:
        problem = f"Nothing ran on the {kind} device, so this is no golden for it. Use `--device cpu`."
        raise Refusal(None, "output", problem)
    if kind == "cpu" and (others := sorted((used or set()) - {"cpu", "meta"})):
        problem = f"The model moved itself to {others[0]}, so this is no golden for the CPU. Run it on that device."
        raise Refusal(None, "output", problem)
