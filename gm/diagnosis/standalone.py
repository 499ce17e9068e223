"""Diagnosing a model that has no golden, against one made on the spot at strict fp32 on the CPU."""

from __future__ import annotations

import dataclasses

import msgspec
import torch

from gm.compare.differences import distances
from gm.compare.expectation import Expectation
from gm.diagnosis import impurity, nondeterministic
from gm.diagnosis.accuracy import finding_of
from gm.diagnosis.causes import diagnose, diagnosis_of
from gm.diagnosis.investigation import Explanation, Investigation, experiment_of
from gm.environment.detect import CPU, detect_key
from gm.environment.flags import STRICT, Flags
from gm.judge.faults import AnyFault
from gm.judge.operators import unsound_operators
from gm.judge.passes import Passes
from gm.measure.golden import Measurement
from gm.result import Diagnosis, Difference
from gm.run.blame import Unavailable
from gm.run.runner import RealPass, Runner

_WAIVED = frozenset({"nonfinite", "vacuous", "unstable", "blunt"})  # they make a bad golden, but this one is not kept


def diagnose_model(runner: Runner) -> tuple[Diagnosis, list[Difference]]:
    """The model runs under torch's flags as they are. It and the random generators are left as they were."""
    runner.options = dataclasses.replace(runner.options, allow=runner.options.allow | _WAIVED)
    try:
        run = runner.run(Flags.current(runner.device))
        if impure := impurity.finding_in(runner, run):
            return Diagnosis(cause=impure.cause, where=impure.where, summary=impure.summary, passes=runner.passes), []
        if fault := Passes(runner, runner.device).kernels(run.flags).fault:
            return _diagnosis_of(fault, runner), []
        return _against_the_cpu(runner, runner.with_draws(run, "torch" if runner.reach.is_compiled else "portable"))
    finally:
        runner.rewind()


def diagnose_kernels(passes: Passes, run: RealPass) -> Diagnosis | None:
    """A kernel or an operator that is unsound, which takes no golden to show."""
    fault = passes.kernels(run.flags).fault or next(iter(passes.examination(run.flags).operators or ()), None)
    return _diagnosis_of(fault, passes.runner) if fault else None


def _diagnosis_of(fault: AnyFault, runner: Runner) -> Diagnosis:
    found = finding_of(runner, fault)
    return Diagnosis(
        cause=found.cause,
        where=found.where,
        summary=found.summary,
        passes=runner.passes,
        module=found.module,
        operator=found.operator,
        step=fault.site.step,
        phase=fault.site.phase,
    )


def _against_the_cpu(runner: Runner, run: RealPass) -> tuple[Diagnosis, list[Difference]]:
    device: torch.device = CPU
    try:
        reference = runner.again(STRICT, device=CPU)
    except Unavailable:  # the model runs only where it is
        device, reference = runner.device, runner.again(STRICT)
    passes = Passes(runner, device)
    if varies := nondeterministic.without_a_golden(passes, reference):
        return Diagnosis(cause=varies.cause, where=varies.where, summary=varies.summary, passes=runner.passes), []
    measurement = Measurement(passes, "fp32", reference, quick=True)
    golden = measurement.golden(detect_key(device, "fp32"), reference)
    found = distances(run.outputs, golden, "fp32", check_dtypes=False)
    failed = [difference for difference in found if difference.failed]
    on_cpu = golden if device == CPU else None
    investigation = Investigation(
        Passes(runner, runner.device),
        run,
        detect_key(runner.device, "fp32"),
        Expectation(golden, "fp32"),
        failed,
        golden,
        on_cpu,
    )
    if failed:
        return msgspec.structs.replace(diagnose(investigation), passes=runner.passes), failed
    investigation.note(experiment_of("as run", found))
    finding = nondeterministic.find(investigation) or _unsound_operator(runner, run)
    diagnosis = diagnosis_of(investigation, finding, runner.passes)
    if names := [output.name for output in run.outputs if not output.comparator.is_finite(output.fields)]:
        summary = f"{diagnosis.summary} But {names[0]} holds NaN or infinity, at strict fp32 too."
        diagnosis = msgspec.structs.replace(diagnosis, summary=summary)
    return diagnosis, []


def _unsound_operator(runner: Runner, run: RealPass) -> Explanation | None:
    """At 16 bits the outputs can agree although a kernel is wrong."""
    try:
        faults = unsound_operators(runner, run.flags)
    except Unavailable as error:
        return Explanation("inconclusive", None, f"The operator check could not be made: {error}.")
    return finding_of(runner, faults[0]) if faults else None
