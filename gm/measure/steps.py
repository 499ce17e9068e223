"""Measuring a run of steps. Each probe is a whole run, so there are few, and the steps around one are its samples.

The limits of the real values serve where there is no reference to carry the verdict, as for `gm.lookup`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence

import msgspec

from gm.compare.outputs import Outputs
from gm.deep.passes import DeepPasses, Examination
from gm.environment.detect import detect_key
from gm.environment.flags import Flags
from gm.key import Key, Precision
from gm.measure.assemble import Limits
from gm.measure.golden import Measurement
from gm.measure.noise import Noise
from gm.measure.reference import Reference
from gm.measure.refusals import refusal, require_informative
from gm.measure.repeats import repeated, require_repeatable
from gm.measure.step_reference import pooled, record_step_reference
from gm.measure.trials import Trial
from gm.measure.watch import Watch
from gm.names import output_name, step_of
from gm.run.decisions import Decisions
from gm.run.float64 import Float64
from gm.run.steps.progress import FirstSteps
from gm.schema import Accuracy, Golden, Steps
from gm.steps.passes import COMPARED_STEPS, StepExamination, StepFloat64, StepPasses, prints_of
from gm.steps.reference import compare_steps
from gm.steps.rounding import rounding_limits

_LOOK_BACK, _LOOK_AHEAD = 8, 3  # steps: with the step itself, the twelve samples that a single number gets otherwise
_SAMPLES_WITHOUT_REFERENCE = 4  # these limits then carry the verdict
_COARSE_ROOM = 2  # neighbouring steps share their drift, so they are worth less than separate samples


class StepNoise(Noise):
    """Decisions are left free: a real run cannot be held to another's."""

    def __init__(self, passes: DeepPasses, flags: Flags, outputs: Outputs, reference: Reference | None) -> None:
        super().__init__(passes, flags, outputs, None)
        steps = reference.golden.record.steps if reference else None
        self._lost_at = (steps.lost_at if steps else None) or math.inf
        self._samples = self._roundings = 1 if reference else _SAMPLES_WITHOUT_REFERENCE

    def fine(self, *, quick: bool = False) -> list[Trial]:
        trials = self._attempt("float64", self.float64)
        if not quick:
            again, own = repeated(self._passes, self.flags), self._outputs
            steady = Outputs(own.layout, {o.path: o for o in own if (step_of(o.path) or 0) < self._lost_at})
            require_repeatable(self._passes, self.flags, steady, [again], self.own_rounding or self.flags.precision)
            trials.append(Trial("repeat", False, again))
        for sample in range(self._samples):
            trials += self._attempt("nudge", functools.partial(self.nudge, sample))
        return trials

    def coarse(self, precision: Precision) -> list[Trial]:
        return [dataclasses.replace(trial, scale=_COARSE_ROOM) for trial in super().coarse(precision)]

    def _watch(self, watch: Watch, decisions: Decisions) -> Outputs:
        return self._again(self.flags, within=[FirstSteps(COMPARED_STEPS), watch])


class StepMeasurement(Measurement):
    _passes: StepPasses
    _noise_kind = StepNoise

    def golden(self, key: Key, outputs: Outputs, also: Collection[Precision] = ()) -> Golden:
        prints = prints_of(outputs)
        if (found := prints.first_not_finite()) and "nonfinite" not in self._allow:
            raise refusal("nonfinite", found[1], f"{found[1]} holds NaN or infinity after step {found[0]}.")
        golden = super().golden(key, outputs, also)
        steps = Steps(len(prints.values), digest=prints.digest)
        return Golden(msgspec.structs.replace(golden.record, steps=steps), golden.tensors)

    def _reference_of(self, float64: Float64) -> Reference:
        assert isinstance(float64, StepFloat64)
        return record_step_reference(float64, detect_key(self._passes.device, "fp32"), self._outputs)

    def _differs(self, float64: Float64, reference: Golden) -> bool:
        return bool(compare_steps(float64.run().outputs, reference, 1.0).differences)

    def _vetted(self, limits: Limits, trials: Sequence[Trial], precision: Precision) -> Limits:
        """Any value may drift, and one step may well yield zeros. A run that trains need yield nothing at all."""
        limits, own = pooled(limits, _LOOK_BACK, _LOOK_AHEAD), self._outputs
        if self._reference is None:
            return super()._vetted(limits, trials, precision)
        for trial in () if "unstable" in self._allow else trials:
            if other := sorted(own.by_path.keys() ^ trial.outputs.by_path.keys()):
                problem = (
                    f"{output_name(other[0])} comes or goes under the {trial.probe} probe. Fix the number of steps."
                )
                raise refusal("unstable", other[0], problem)
        if not prints_of(own).of_kind("gradient", "update").any():
            sharp = self._reference.sharp if prints_of(own).of_kind("yield").any() else ()
            require_informative(own, limits, precision, self._allow, sharp)
        return limits

    def _accuracy_of(self, examination: Examination, precision: Precision, tipped: str | None) -> Accuracy | None:
        found = super()._accuracy_of(examination, precision, tipped)
        if found is None or found.unit is None or not isinstance(examination, StepExamination):
            return found
        return msgspec.structs.replace(found, phases=rounding_limits(examination.phases, found.unit))

    @functools.cached_property
    def _trace(self) -> None:
        """The reference holds the trace of a run."""


def measurement_of(passes: DeepPasses, precision: Precision, outputs: Outputs, *, quick: bool = False) -> Measurement:
    kind = StepMeasurement if isinstance(passes, StepPasses) else Measurement
    return kind(passes, precision, outputs, quick=quick)
