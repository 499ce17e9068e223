"""The passes behind the deep checks. Each is made once, whether a check or a recording asks for it."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gm.compare.outputs import Outputs
from gm.environment.flags import STRICT, Flags
from gm.judge.examination import Examination, Examiner, Observers, RunObservers
from gm.judge.kernels.check import check_kernels, check_regions
from gm.judge.kernels.findings import Findings
from gm.judge.operators import Screen
from gm.judge.shadow import Gap, Shadow
from gm.judge.survey import Survey
from gm.judge.watch import Watch
from gm.run.blame import Unavailable
from gm.run.compiler import fresh_compiler
from gm.run.decisions import Taken
from gm.run.float64 import Float64
from gm.run.nudge import Perturbation
from gm.run.placement import placed
from gm.run.runner import Context, Pass, RealPass, Runner
from gm.run.scores.follow import Scores
from gm.run.steps.progress import FirstSteps
from gm.run.trace.digest import Digest
from gm.schema import Draws

COMPARED_STEPS = 2  # the second shows what the first has learnt, and neither has had the time to drift


@dataclass(frozen=True)
class Replayed:
    """The result of a float64 pass that took a real pass's decisions."""

    outputs: Outputs
    tipped: str | None  # the first that it would have taken otherwise


class Passes:
    """One program on one device."""

    def __init__(self, runner: Runner, device: torch.device) -> None:
        self.runner, self.device = runner, device
        self._float64: dict[tuple[torch.dtype | None, range | None], Float64] = {}
        self._examiners: dict[Flags, Examiner] = {}
        self._examinations: dict[Flags, Examination] = {}
        self._scores: dict[bool, Scores | None] = {}
        self._digests: dict[Flags, str | None] = {}
        self.surveys: dict[Flags, Survey | None] = {}  # of whole passes that were examined too. None if one failed
        self._to_record: Outputs | None = None
        self._gaps: dict[Flags, list[Gap]] = {}
        self._kernels: dict[Flags, Findings] = {}
        self._regions: dict[Flags, Findings] = {}

    def float64(self, flags: Flags, held: range | None = None) -> Float64:
        """Of the flags, only autocast changes what the model itself can see."""
        if (flags.autocast, held) not in self._float64:
            self._float64[flags.autocast, held] = Float64(self.runner, self.device, flags.autocast, held)
        return self._float64[flags.autocast, held]

    def expect_recording(self, outputs: Outputs) -> None:
        """The real passes that are examined from now on are surveyed too. `outputs` are those of any of them."""
        self._to_record = outputs

    def expect_examination(self, flags: Flags) -> None:
        """Make its real pass now. In float32, the plain float64 pass can then mostly stand in for its other one."""
        float64 = self.float64(flags)
        if flags.precision == "fp32" and not (float64.has_run or float64.guests or flags in self._examinations):
            float64.guests += self._examiner(flags).guests()

    def with_draws(self, ordinary: RealPass, kind: Draws) -> RealPass:
        """The search for draws, in the pass of an examination that is sure to follow."""
        flags, runner = ordinary.flags, self.runner
        observers = self._observers(flags)
        seen: list[tuple[Outputs, object]] = []

        def examined() -> Outputs | None:
            way = runner.way_of_drawing
            with contextlib.suppress(Unavailable):  # an observer may be the reason
                seen.append((self._real(flags, observers.all()), way))
            return observers.trusted(seen[0][0], ordinary.outputs) if seen else None

        run = runner.with_draws(ordinary, kind, examined)
        for outputs in (outputs for outputs, way in seen if way == runner.way_of_drawing):
            self.followed_by(flags, observers, outputs, ordinary.outputs)
        return run

    def has_examiner(self, flags: Flags) -> bool:
        return flags in self._examiners

    def follow(self, flags: Flags) -> Survey | None:
        """One whole real pass for all its observers. None if it is too late for that, or the pass fails."""
        if flags not in self._examiners and flags not in self._examinations and flags not in self.surveys:
            observers = self._observers(flags)
            try:
                self.followed_by(flags, observers, self._real(flags, observers.all()))
            except Unavailable:  # each check then finds out by itself what it cannot do
                self.surveys[flags] = None
        return self.surveys.get(flags)

    def followed_by(
        self, flags: Flags, observers: Observers, outputs: Outputs, ordinary: Outputs | None = None
    ) -> None:
        self._examiners[flags] = Examiner(functools.partial(self._real, flags), observers, have_seen=True)
        if isinstance(observers, RunObservers):
            self._gaps[flags] = observers.shadow.gaps
        if observers.survey:
            self.surveys[flags] = self._surveyed(flags, observers.survey, observers.trusted(outputs, ordinary))

    def survey(self, flags: Flags, *, in_full: bool) -> Survey:
        """With its outputs. Without `in_full`, and of a run, only `watch` and `decisions` are sure to be there."""
        if in_full and (followed := self.follow(flags)) and followed.outputs:
            return followed
        if self.runner.is_run:
            survey = Survey(Watch(self.device))
            return replace(survey, outputs=self._real(flags, [survey.watch, FirstSteps(COMPARED_STEPS)]))
        survey = (self._full_survey(flags) if in_full else None) or Survey(Watch(self.device))
        return self._surveyed(flags, survey, self._real(flags, survey.observers()))

    def examination(self, flags: Flags) -> Examination:
        if flags not in self._examinations:
            self._examinations[flags] = self._examiner(flags).finish(self.float64(flags))
            del self._examiners[flags]
        return self._examinations[flags]

    def screening(self, flags: Flags) -> Examination:
        """As much of the examination as a check needs, which may be a pass less."""
        with contextlib.suppress(Unavailable):  # the examination then says why
            if flags in self._examiners and (found := self._examiners[flags].acquittal(self.float64(flags))):
                return found
        return self.examination(flags)

    def examine(self, run: Pass, flags: Flags, screen: Screen | None = None) -> Examination:
        """Of another pass than the real one."""
        return Examiner(run, Observers(screen)).finish(self.float64(flags))

    def kernels(self, flags: Flags) -> Findings:
        """Of the kernels that have a formula."""
        if flags not in self._kernels:
            is_due = self.runner.may_call_kernels and self.device == self.runner.device
            found = check_kernels(functools.partial(self._real, flags)).findings if is_due else Findings()
            is_its_own = self.runner.kernels.have_run or self.runner.has_compiled_code  # or another case's are declared
            self._kernels[flags] = found if is_its_own else Findings()
        return self._kernels[flags]

    def regions(self, flags: Flags) -> Findings:
        """Of compiled code, once an eager pass has shown whether there is any. A compiler uses TF32 where it likes."""
        runner = self.runner
        if not runner.has_compiled_code or runner.draws == "portable" or self.device != runner.device:
            return Findings()
        if flags not in self._regions:
            is_judged = flags.precision != "tf32"
            self._regions[flags] = check_regions(runner, flags).findings if is_judged else Findings(obstacle="TF32")
        return self._regions[flags]

    def digest(self, flags: Flags) -> str | None:
        if flags not in self._digests:
            try:
                self._real(flags, [digest := Digest()])
                self._digests[flags] = digest.hexdigest()
            except Unavailable:
                self._digests[flags] = None
        return self._digests[flags]

    def scores_in_float32(self, *, with_picks: bool) -> Scores | None:
        """None unless a whole real pass can be followed, and rounds no worse than float32."""
        survey = self.surveys.get(STRICT)
        if survey and survey.scores and survey.outputs and not with_picks:
            return _if_in_float32(survey.scores, survey.watch)
        if with_picks not in self._scores:
            scores, watch = Scores(with_picks=with_picks), Watch(self.device, math.inf)
            try:
                self._real(STRICT, [scores, watch])
                self._scores[with_picks] = _if_in_float32(scores, watch)
            except Unavailable:
                self._scores[with_picks] = None
        return self._scores[with_picks]

    def gaps(self, flags: Flags) -> list[Gap]:
        """Of all the steps of the real run. It raises `Unavailable` if they cannot be followed."""
        if flags not in self._gaps:
            self._gaps[flags] = gaps_of(functools.partial(self._real, flags))
        return self._gaps[flags]

    def replayed(self, flags: Flags) -> Replayed | None:
        """None if the pass takes no decision, or float64 cannot follow it, as when a run has drifted away."""
        taken = self._replayable(flags)
        try:
            return Replayed(*self.float64(flags).replaying(taken)) if taken else None
        except Unavailable:
            return None

    def tipped(self, flags: Flags) -> str | None:
        """As in `Replayed`. Up to that decision the plain float64 pass is the same, so it can mostly tell."""
        with contextlib.suppress(Unavailable):
            taken = self._replayable(flags)
            if taken and (first := self.float64(flags).run().decisions.first_unlike(taken)) and first.kind == "step":
                return first.place
        return replayed.tipped if (replayed := self.replayed(flags)) else None

    def moved(self, flags: Flags, perturbation: Perturbation, within: Sequence[Context] = ()) -> Outputs:
        """A real pass from other last bits."""
        return self.changed(flags, perturbation.change(), within)

    def changed(
        self,
        flags: Flags,
        change: Callable[[Tensor], Tensor],
        within: Sequence[Context] = (),
        *,
        compiled: bool = False,
    ) -> Outputs:
        """A real pass with each weight and input changed. The guards of compiled code may miss that."""
        within = [placed(self.runner.parts, None, change), *([fresh_compiler()] if compiled else []), *within]
        return self.runner.again(
            flags, device=self.device, within=within, change=lambda _, x: change(x), compiled=compiled
        )

    def _examiner(self, flags: Flags) -> Examiner:
        if flags not in self._examiners:
            self._examiners[flags] = Examiner(functools.partial(self._real, flags), Observers(self._screen(flags)))
        return self._examiners[flags]

    def _observers(self, flags: Flags) -> Observers:
        if self.runner.is_run:
            return RunObservers(self.device, with_digest=self.runner.starts_slowly and flags not in self._digests)
        return Observers(self._screen(flags), self._full_survey(flags))

    def _full_survey(self, flags: Flags) -> Survey | None:
        """Noise is measured in float32, so of another precision only the digest is wanted."""
        if self._to_record is None:
            return None
        if flags.precision != "fp32":
            return Survey(Watch(self.device), digest=Digest())
        return Survey.in_full(self.runner, self.device, self._to_record)

    def _surveyed(self, flags: Flags, survey: Survey, outputs: Outputs | None) -> Survey:
        if survey.digest and outputs:
            self._digests[flags] = survey.digest.hexdigest()
        return replace(survey, outputs=outputs)

    def _replayable(self, flags: Flags) -> Mapping[Hashable, Taken]:
        return {} if self.runner.is_run else self.examination(flags).decisions.taken

    def _screen(self, flags: Flags) -> Screen:
        return Screen(thins=flags.precision == "fp32" and not self.runner.is_run)

    def _real(self, flags: Flags, within: Sequence[Context]) -> Outputs:
        return self.runner.again(flags, device=self.device, within=within)


def _if_in_float32(scores: Scores, watch: Watch) -> Scores | None:
    return None if watch.rounds_to or watch.sets_tf32 else scores


def gaps_of(run: Pass) -> list[Gap]:
    run([shadow := Shadow()])
    return shadow.gaps
