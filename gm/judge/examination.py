"""Examining a real pass: its operators, and each module's own rounding error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from gm.compare.differences import are_identical
from gm.compare.outputs import Outputs
from gm.judge.faults import OperatorFault
from gm.judge.modules import OUTSIDE, ModuleErrors
from gm.judge.operators import SCREENED_STEPS, Screen
from gm.judge.optimizers import FusedSteps
from gm.judge.shadow import Shadow
from gm.judge.survey import Survey
from gm.judge.tape import Playback, Tape
from gm.judge.watch import Watch
from gm.run.blame import Unavailable
from gm.run.decisions import Decisions, Replay
from gm.run.float64 import Float64
from gm.run.runner import Context, Pass
from gm.run.steps.progress import FirstSteps
from gm.run.stream import Interceptor
from gm.run.trace.digest import Digest


@dataclass(frozen=True)
class Examination:
    """What one real pass showed. A part that could not be examined is None, and `obstacle` says why."""

    decisions: Decisions
    operators: list[OperatorFault] | None
    modules: ModuleErrors | None
    obstacle: str | None = None
    # For each 16-bit kernel that the reference does not run, by its place: the smallest change of it that fails.
    kernels: dict[str, float] = field(default_factory=dict)


class Observers:
    """Those of one real pass. They follow the first steps of a run."""

    def __init__(self, screen: Screen | None, survey: Survey | None = None) -> None:
        """Without a screen the operators are not judged, as when a precision is emulated."""
        self.tape, self.fused, self.screen, self.survey = Tape(), FusedSteps(), screen, survey
        self.decisions = survey.decisions if survey else Decisions(1)

    def trusted(self, outputs: Outputs, ordinary: Outputs | None = None) -> Outputs | None:
        """Those of their pass, if it is sure that one without observers gives the same, or one has."""
        is_in_doubt = self.screen is not None and self.screen.may_disturb
        return None if is_in_doubt and not (ordinary and are_identical(outputs, ordinary)) else outputs

    def all(self) -> list[Interceptor]:
        screens = [self.fused, self.screen] if self.screen else []
        return [self.tape, *screens, *(self.survey.observers() if self.survey else [self.decisions])]


class RunObservers(Observers):
    """All that a check or a recording wants to know of a whole real run."""

    def __init__(self, device: torch.device, *, with_digest: bool) -> None:
        super().__init__(Screen(), Survey(Watch(device), Decisions(1), digest=Digest() if with_digest else None))
        self.shadow = Shadow()

    def all(self) -> list[Interceptor]:
        return [self.shadow, *super().all()]


class Examiner:
    def __init__(self, run: Pass, observers: Observers, *, have_seen: bool = False) -> None:
        """Makes the real pass, unless the observers `have_seen` one."""
        self._run, self._screen = run, observers.screen
        self._tape, self._decisions, self._fused = observers.tape, observers.decisions, observers.fused
        self._unforced: Playback | None = None
        first = FirstSteps(SCREENED_STEPS if self._screen else 1)
        self._obstacle = None if have_seen else self._attempt([first, *observers.all()])

    def guests(self) -> list[Context]:
        """For a float64 pass that is made anyway. If errors stay small as they pile up, no module's own is large."""
        if self._obstacle or self._tape.units:
            return []
        self._unforced = Playback(self._tape, forces=False)
        return [self._unforced]

    def acquittal(self, float64: Float64) -> Examination | None:
        """If no limit can fail, even by errors that have piled up. Those set no limit, and name no module."""
        if self._screen is None or (piled_up := self._piled_up(float64)) is None:
            return None
        if piled_up.within_floor() != piled_up.errors.keys():
            return None
        operators = [*self._screen.faults.values(), *self._fused.faults]
        kernels = self._screen.foreign | _kernels_of(piled_up, float64)
        return Examination(self._decisions, operators, piled_up, None, kernels)

    def finish(self, float64: Float64) -> Examination:
        if self._obstacle:
            return Examination(self._decisions, None, None, self._obstacle)
        try:
            modules, obstacle = self._modules(float64), None
        except Unavailable as error:
            modules, obstacle = None, str(error)
        kernels = _kernels_of(modules, float64) if modules else {}
        if self._screen is None:
            return Examination(self._decisions, None, modules, obstacle, kernels)
        # Each call of a module is measured. Where one shows more than rounding, no operator is left out.
        closer = Screen(only=(doubted := self._screen.thinned - (modules.within_floor() if modules else set())))
        if doubted and (stop := self._attempt([FirstSteps(SCREENED_STEPS), closer])):
            return Examination(self._decisions, None, None, stop)
        operators = [*(closer.faults | self._screen.faults).values(), *self._fused.faults]
        return Examination(self._decisions, operators, modules, obstacle, self._screen.foreign | kernels)

    def _piled_up(self, float64: Float64) -> ModuleErrors | None:
        if not (self._unforced and self._unforced.is_over and float64.run().decisions.are_as(self._decisions.taken)):
            return None
        return self._unforced.errors(float64.run())

    def _modules(self, float64: Float64) -> ModuleErrors:
        run, piled_up = float64.run(), self._piled_up(float64)
        doubted = piled_up.doubted() if piled_up else None
        if piled_up and not doubted:
            return piled_up
        forced = Playback(self._tape, forces=True, only=doubted)
        only = {None if name == OUTSIDE else name for name in doubted} if doubted else None
        float64.watched([FirstSteps(1), forced, Replay(self._decisions.taken)], only)
        return piled_up.corrected_by(forced.errors(run)) if piled_up else forced.errors(run)

    def _attempt(self, within: Sequence[Context]) -> str | None:
        """Why the real pass cannot be made so, if it cannot."""
        try:
            self._run(within)
        except Unavailable as error:
            return str(error)
        return None


def _kernels_of(modules: ModuleErrors, float64: Float64) -> dict[str, float]:
    label = float64.runner.parts.label
    return {f"a kernel in {label(name) or 'the model'}": least for name, least in modules.kernels().items()}
