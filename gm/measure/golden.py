"""Turning a result into a golden: its limits, its reference, its fingerprints and its trace."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence

import msgspec
import torch
from torch import Tensor

from gm.compare.bounds import Calibration
from gm.compare.comparators.base import tensors_of
from gm.compare.expectation import Expectation
from gm.compare.outputs import Output, Outputs
from gm.environment.detect import detect_key
from gm.environment.flags import Flags
from gm.errors import Refusal
from gm.judge.departure import departure
from gm.judge.due import float32_suffices, needs_deep
from gm.judge.gaps import step_limits
from gm.judge.passes import Passes, gaps_of
from gm.judge.ties import has_tie
from gm.key import PRECISIONS, Key, Precision
from gm.measure.assemble import Limits, assemble
from gm.measure.bluntness import require_examined, require_sharp, why_wide
from gm.measure.compiled import eager_outputs, require_as_eager
from gm.measure.noise import Noise
from gm.measure.reference import Reference, record_reference
from gm.measure.refusals import effective, refusal, require_finite, require_informative, require_stable
from gm.measure.steps import StepNoise, require_checkable, with_neighbours, without_chaos
from gm.measure.trials import Trial, limit_from, samples_of
from gm.measure.unused import unused_warnings
from gm.remedies import without_formula
from gm.run.blame import Unavailable
from gm.run.runner import Runner
from gm.run.trace.calls import Trace
from gm.run.trace.prints import StepOutputs
from gm.schema import Accuracy, Golden, Refused
from gm.tensors.fingerprint import fingerprints
from gm.tensors.kinds import dtype_name


class Measurement:
    """One model on one device. Its probes and its reference are shared by the goldens of every precision."""

    def __init__(self, passes: Passes, precision: Precision, outputs: Outputs, *, quick: bool = False) -> None:
        """`outputs` is the result at `precision`, which is fp32 unless the model cannot run at that.

        `quick` gives only limits, for a diagnosis that has no golden.
        """
        self._passes, self._runner, self._quick = passes, passes.runner, quick
        outputs = outputs if quick else eager_outputs(self._runner, passes.device, precision, outputs)
        self._precision, self._outputs, self._allow = precision, outputs, passes.runner.options.allow
        self._unavailable: dict[str, str] = {}
        self._float64 = passes.float64(Flags.of(precision))
        self._key = detect_key(passes.device, "fp32")
        if not quick:
            passes.expect_recording(outputs)
            passes.follow(Flags.of(precision))
            passes.expect_examination(Flags.of(precision))
        self._reference = None if quick else self._record_reference()
        self._noise = (StepNoise if self._runner.is_run else Noise)(
            passes, Flags.of(precision), outputs, self._reference, in_full=not quick
        )
        self.warnings: list[str] = []

    def ran_on(self) -> set[str] | None:
        """The kinds of device that computed something, if that could be watched."""
        return self._noise.watch.device_types if self._noise.watch else None

    def golden(self, key: Key, outputs: Outputs, also: Collection[Precision] = ()) -> Golden:
        """`outputs` is the result at the key's precision. A refusal at one of the others is recorded, not raised."""
        prints, steps = (outputs.prints, outputs.steps()) if isinstance(outputs, StepOutputs) else (None, None)
        if prints and (site := prints.first_not_finite()) and "nonfinite" not in self._allow:
            raise refusal("nonfinite", site.name, f"{site.name} holds NaN or infinity after step {site.step}.")
        require_finite(outputs, self._allow, "" if key.precision == "fp32" else f" at {key.precision}")
        eager = outputs if self._quick else eager_outputs(self._runner, self._passes.device, key.precision, outputs)
        limits, accuracy, refused, under = {}, {}, {}, dict[Precision, Golden]()
        for precision in dict.fromkeys([key.precision, *(p for p in PRECISIONS if p in also)]):
            is_real = precision == key.precision
            try:
                own = self._limits(precision, eager if is_real else None)
                found = None if self._quick else self._accuracy(precision, is_real=is_real)
                under |= self._reference_under(precision, is_real=is_real)
            except Refusal as error:
                if is_real:
                    raise
                refused[precision] = Refused(error.word or "", error.where, str(error))
            else:
                limits[precision], accuracy[precision] = own, found
        if not self._quick:
            self._warn(limits[key.precision])
        bare, trace = assemble(key, "run", outputs, limits), self._trace
        self.warnings += require_as_eager(self._runner, bare, outputs, eager, lambda: self._has_tie(key.precision))
        self._runner.rewind()
        weights, inputs = weights_of(self._runner), inputs_of(self._runner)
        record = msgspec.structs.replace(
            bare.record,
            refused=refused,
            steps=msgspec.structs.replace(steps, digest=prints.digest) if steps and prints else None,
            unavailable=self._unavailable | self._noise.unavailable,
            rounds_itself=self._noise.own_rounding is not None,
            draws=self._runner.draws,
            unportable=self._runner.unportable,
            weights=tuple(weights),
            inputs=tuple(inputs),
            modules=trace.modules if trace else {},
            dtypes=dtypes_of({**weights, **inputs}),
            accuracy={precision: found for precision, found in accuracy.items() if found is not None},
        )
        evidence = {"weights": fingerprints(weights), "inputs": fingerprints(inputs)}
        golden = Golden(record, bare.tensors | evidence | (trace.tensors() if trace else {}))
        golden = golden.with_reference(self._reference.golden.with_under(under) if self._reference else None)
        return Golden(msgspec.structs.replace(golden.record, digest=self._digest(golden, outputs)), golden.tensors)

    def _digest(self, golden: Golden, outputs: Outputs) -> str | None:
        """It spares later checks the deep ones, if those would be due and all that the model runs is an operator."""
        flags = Flags.of(golden.record.key.precision)
        if golden.reference is None or golden.reference.record.unavailable or self._runner.has_compiled_code:
            return None
        expected = Expectation(golden, flags.precision)
        if self._passes.examination(flags).kernels or not needs_deep(outputs, expected, ()):
            return None
        return None if float32_suffices(self._passes, outputs, expected) else self._passes.digest(flags)

    def _has_tie(self, precision: Precision) -> bool:
        """Coarse rounding tips some decision of almost any pass."""
        if self._reference is None or self._runner.is_run or not (taken := self._float64.run().decisions.taken):
            return False
        return precision != "fp32" or self._noise.own_rounding is not None or has_tie(self._float64, taken)

    def _record_reference(self) -> Reference | None:
        try:
            survey = self._passes.surveys.get(Flags.of(self._precision))
            real = survey.scores.added_to(self._outputs) if survey and survey.scores else self._outputs
            free = record_reference(self._float64, self._key, real)
            return without_chaos(free, self._passes, Flags.of(self._precision), self._key, self._outputs)
        except Unavailable as error:
            self._unavailable["reference"] = str(error)
            return None

    def _reference_under(self, precision: Precision, *, is_real: bool) -> dict[Precision, Golden]:
        """A reference of its own, if autocast makes the model compute something else."""
        flags = self._flags_at(precision, is_real=is_real)
        if self._reference is None or flags.autocast == self._float64.autocast:
            return {}
        float64 = self._passes.float64(flags, self._reference.golden.record.held)
        try:
            outputs = float64.run().outputs
            is_own = departure(outputs.without_tolerance(), self._reference.golden)
            return {precision: record_reference(float64, self._key, self._outputs).golden} if is_own else {}
        except Unavailable as error:
            raise Refusal(None, "output", f"At {precision}, the reference cannot be made: {error}.") from error

    def _flags_at(self, precision: Precision, *, is_real: bool) -> Flags:
        emulation = None if is_real else self._noise.emulations.get(precision)
        return emulation[1] if emulation else Flags.of(precision)

    @functools.cached_property
    def _fine(self) -> list[Trial]:
        return self._noise.fine(quick=self._quick)

    @functools.cached_property
    def _own_limits(self) -> Limits:
        return self._measure(self._precision, None)

    def _limits(self, precision: Precision, real: Outputs | None) -> Limits:
        return self._own_limits if precision == self._precision else self._measure(precision, real)

    def _measure(self, precision: Precision, real: Outputs | None) -> Limits:
        coarse = [] if precision == self._precision else self._coarse(precision, real)
        trials, noise = [*self._fine, *coarse], self._noise
        is_measured = any(trial.probe != "repeat" for trial in trials)
        if not is_measured:
            why = noise.unavailable.get("nudge")
            self.warnings.append(
                f"Rounding could not be measured ({why}), so the limits are the defaults for bare values."
            )
        calibration = Calibration(precision, is_measured, noise.own_rounding is not None, torch.float32 in noise.dtypes)
        limits = {
            output.path: msgspec.structs.replace(
                limit_from(output, trials, calibration), dtypes=_other_dtypes(output, () if real else coarse)
            )
            for output in self._outputs
        }
        return self._vetted(limits, trials, precision)

    def _vetted(self, limits: Limits, trials: Sequence[Trial], precision: Precision) -> Limits:
        """The limits, unless they would make a bad golden."""
        reference = self._reference
        if isinstance(self._outputs, StepOutputs):
            limits = with_neighbours(limits, self._outputs)
            if reference:
                require_checkable(self._outputs, limits, trials, reference, precision, self._allow)
                return limits
        has_ties = reference is not None and reference.is_steady  # a check can then show a flip to be one
        require_stable(self._outputs, limits, [t for t in trials if not (t.tipped and has_ties)], self._allow)
        sharp = reference.sharp if reference else ()
        self.warnings += require_informative(self._outputs, limits, precision, self._allow, sharp)
        if "blunt" not in self._allow and not self._quick:
            absent = self._unavailable.get("reference")
            why = f"there is no float64 reference ({absent})" if absent else why_wide(self._float64)
            require_sharp(filter(self._is_unguarded, self._outputs), limits, precision, why)
        return limits

    def _is_unguarded(self, output: Output) -> bool:
        """Whether no reference checks it sharply. Later steps of a run drift, and `vacuous` waives pure noise."""
        reference = self._reference
        if output.site.step:
            return False
        if reference is None:
            return True
        return output.path in reference.blunt and (output.path in reference.sharp or "vacuous" not in self._allow)

    def _coarse(self, precision: Precision, real: Outputs | None) -> list[Trial]:
        trials = self._noise.coarse(precision)
        trials += [Trial(precision, True, real, tipped=self._noise.replays and bool(trials))] if real else []
        if not trials:
            reason = self._noise.unavailable.get(f"emulated {precision}")
            raise Refusal(None, "output", f"{precision} cannot be emulated for this model ({reason}).")
        for trial in trials:
            require_finite(trial.outputs, self._allow, f" at {precision}")
        return trials

    def _accuracy(self, precision: Precision, *, is_real: bool) -> Accuracy | None:
        flags, emulation = Flags.of(precision), None if is_real else self._noise.emulations.get(precision)
        if not emulation:
            self._passes.follow(flags)
        examination = self._passes.examine(*emulation) if emulation else self._passes.examination(flags)
        tipped = None if emulation else self._passes.tipped(flags)
        if self._reference and "blunt" not in self._allow:
            require_examined(examination, precision)
        if examination.modules is None and examination.operators is None:
            return None
        unit, modules = examination.modules.limits(precision) if examination.modules else (None, {})
        operators = {fault.operator: fault.error.rounded() for fault in examination.operators or ()}
        decisions = examination.modules.decisions if examination.modules else None
        found = Accuracy(unit, modules, operators, tipped, decisions)
        if is_real:
            biases = self._passes.kernels(flags).biases() | self._passes.regions(flags).biases()
            found = msgspec.structs.replace(found, kernels=biases)
        if unit is None or not self._runner.is_run:
            return found
        try:
            phases, gaps = step_limits(gaps_of(emulation[0]) if emulation else self._passes.gaps(flags), unit)
        except Unavailable as error:
            if "blunt" in self._allow:
                return found
            raise refusal("blunt", "output", f"At {precision}, its steps cannot be followed: {error}.") from error
        return msgspec.structs.replace(found, phases=phases, gaps=gaps)

    @functools.cached_property
    def _trace(self) -> Trace | None:
        noise, parts = self._noise, self._runner.parts
        if self._quick or not parts.roots or self._runner.is_run:  # a run's trace is in its reference
            return None
        try:
            run = functools.partial(self._runner.again, noise.flags, device=noise.device)
            tracer = noise.survey and noise.survey.tracer
            trace = tracer.trace(parts) if tracer else Trace.take(parts, lambda within: run(within=within))
        except Unavailable as error:
            self._unavailable["trace"] = str(error)
            return None
        if self._reference and (exact := Trace.stored_in(self._reference.golden)):
            return trace.with_noise([exact], and_theirs=True)
        others = []
        for probe in (noise.float64, functools.partial(noise.nudge, 0)):
            with contextlib.suppress(Unavailable):  # recorded as unavailable when the outputs were measured
                others.append(Trace.take(parts, probe))
        return trace.with_noise(others)

    def _warn(self, limits: Limits) -> None:
        self.warnings += self._unused
        if kernels := self._without_formula():
            self.warnings.append(without_formula(kernels))
        if self._noise.own_rounding == "tf32":
            self.warnings.append("The model switches TF32 on for itself, so a new golden gets the limits of tf32.")
        for output in self._outputs:
            if output.tolerance and (limit := limits.get(output.path)):
                own, samples = effective(output, limit), samples_of(output, self._fine)
                if not all(output.comparator.agrees(sample.fields, output.fields, own) for sample in samples):
                    self.warnings.append(f"Your tolerance for {output.name} is below its rounding noise.")

    def _without_formula(self) -> list[str]:
        """Other libraries' operators, and the kernels that are no operators, by the class of their module."""
        modules, run = self._runner.parts.modules(), self._float64.run() if self._reference else None
        owners = (
            modules.get(name) if name is not None else None for name in (run.unseen | run.replaced if run else ())
        )
        kinds = {"the model" if module is None else type(module).__name__ for module in owners}
        watch = self._noise.watch
        return [*sorted(watch.foreign if watch else ()), *(f"a kernel in {kind}" for kind in sorted(kinds))]

    @functools.cached_property
    def _unused(self) -> list[str]:
        """Only a pass with twins shows whether a kernel that gm cannot see takes something."""
        noise = self._noise
        found = self._reference and unused_warnings(
            self._float64, noise.flags, noise.device, self._outputs, noise.survey.uses if noise.survey else None
        )
        return found or []


def _other_dtypes(output: Output, coarse: Sequence[Trial]) -> dict[str, str]:
    """By field, the dtype that a precision gives where that is not the stored one."""
    own, samples = tensors_of(output.fields), samples_of(output, coarse)
    predicted = tensors_of(samples[-1].fields) if samples else {}
    return {field: dtype_name(t) for field, t in predicted.items() if field in own and t.dtype != own[field].dtype}


def dtypes_of(values: Mapping[str, object]) -> dict[str, str]:
    return {name: dtype_name(t) for name, t in values.items() if isinstance(t, Tensor) and t.dtype != torch.float32}


def weights_of(runner: Runner) -> Mapping[str, object]:
    return runner.parts.state()


def inputs_of(runner: Runner) -> Mapping[str, object]:
    named = {**runner.inputs.tensors(), **runner.inputs.constants()}
    return {f"input.{path}": value for path, value in named.items()} | other_inputs_of(runner)


def other_inputs_of(runner: Runner) -> dict[str, object]:
    """Images, seeds and the like, of which a golden need not hold fingerprints."""
    seeds = {f"seed of {path or 'the generator'}": seed for path, seed in runner.seeds.items()}
    return {f"input.{path}": value for path, value in runner.inputs.others().items()} | seeds
