"""Measuring a run of steps. Each probe is a whole run, so there are few, and the steps around one are its samples.

The limits of the real values serve where there is no reference to carry the verdict, as for `gm.lookup`.

A run is chaotic if a step's limit would be over 1%, and is held from the step before its limit reaches 0.01%. If it is
chaotic even then, as when its state is in NumPy, it is checked up to the step at which a limit reaches the size of its
values. A recording makes three runs in float64 and three real ones. Each further precision takes one and two more, and
a chaotic run three more in float64.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Collection, Sequence

from gm.compare.outputs import Outputs
from gm.environment.flags import Flags
from gm.judge.passes import Passes
from gm.key import Key, Precision
from gm.measure.assemble import Limits
from gm.measure.noise import Noise
from gm.measure.reference import Reference, record_reference
from gm.measure.refusals import refusal, require_informative
from gm.measure.repeats import repeated, require_repeatable
from gm.measure.step_limits import first_wider, pooled
from gm.measure.trials import Trial
from gm.names import output_name
from gm.result import TOO_BLUNT
from gm.run.blame import Unavailable
from gm.run.trace.prints import StepOutputs, prints_of

_STILL_SHARP = 1e-4  # a chaotic run is held before its limit is this wide: weights that far apart seldom tip a ReLU
_LOOK_BACK, _LOOK_AHEAD = 8, 3  # steps: with the step itself, the twelve samples that a single number gets otherwise
_SAMPLES_WITHOUT_REFERENCE = 4  # these limits then carry the verdict
_COARSE_ROOM = 2  # neighbouring steps share their drift, so they are worth less than separate samples


class StepNoise(Noise):
    """Decisions are left free: a real run cannot be held to another's."""

    def __init__(
        self, passes: Passes, flags: Flags, outputs: Outputs, reference: Reference | None, *, in_full: bool = False
    ) -> None:
        super().__init__(passes, flags, outputs, None, in_full=in_full)
        steps = reference.golden.record.steps if reference else None
        self._steady_until = (steps and (steps.held_from or steps.lost_at)) or math.inf
        self._samples = self._roundings = 1 if reference else _SAMPLES_WITHOUT_REFERENCE

    def fine(self, *, quick: bool = False) -> list[Trial]:
        trials = self._in_float64()
        if not quick:
            followed, own = self._passes.surveys.get(self.flags), self._outputs
            whole = followed.outputs if followed else None
            again = whole if whole and prints_of(whole) is not prints_of(own) else repeated(self._passes, self.flags)
            steady = Outputs(own.layout, {o.path: o for o in own if (o.site.step or 0) < self._steady_until})
            require_repeatable(self._passes, self.flags, steady, [again], self.own_rounding or self.flags.precision)
            trials.append(Trial("repeat", False, again))
        for sample in range(self._samples):
            trials += self._attempt("nudge", functools.partial(self.nudge, sample))
        return trials

    def coarse(self, precision: Precision) -> list[Trial]:
        return [dataclasses.replace(trial, scale=_COARSE_ROOM) for trial in super().coarse(precision)]


def without_chaos(free: Reference, passes: Passes, flags: Flags, key: Key, real: Outputs) -> Reference:
    """The reference of a run. If last bits come to decide it, its later steps are held at an earlier state."""
    steps = free.golden.record.steps
    if steps is None or not first_wider(free.golden, TOO_BLUNT):
        return free
    first = max(1, (first_wider(free.golden, _STILL_SHARP) or 0) - 1)
    with contextlib.suppress(Unavailable):  # the run is then refused as blunt
        held = record_reference(passes.float64(flags, range(first, steps.count)), key, real)
        if held.golden.record.steps and held.golden.record.steps.count == steps.count:
            return held
    return free


def with_neighbours(limits: Limits, outputs: Outputs) -> Limits:
    return pooled(limits, outputs, _LOOK_BACK, _LOOK_AHEAD)


def require_checkable(
    own: StepOutputs,
    limits: Limits,
    trials: Sequence[Trial],
    reference: Reference,
    precision: Precision,
    allow: Collection[str],
) -> None:
    """Any value may drift, and one step may well yield zeros. A run that trains need yield nothing at all."""
    for trial in () if "unstable" in allow else trials:
        if other := sorted(own.by_path.keys() ^ trial.outputs.by_path.keys()):
            problem = f"{output_name(other[0])} comes or goes under the {trial.probe} probe. Fix the number of steps."
            raise refusal("unstable", other[0], problem)
    if not own.prints.of_kind("gradient", "update").any():
        require_informative(own, limits, precision, allow, reference.sharp if own.prints.of_kind("yield").any() else ())
    if "blunt" not in allow and (step := first_wider(reference.golden, TOO_BLUNT)):
        problem = (
            f"From step {step} on, the run could change by {TOO_BLUNT:.0%} and pass: even in float64, last bits "
            "move it so far. End it sooner, yield more often, or keep its state in tensors that the loop holds."
        )
        raise refusal("blunt", str(step), problem)
