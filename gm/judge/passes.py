"""The passes behind the deep checks. Each is made once, whether a check or a recording asks for it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from gm.compare.outputs import Outputs
from gm.environment.flags import Flags
from gm.judge.faults import OperatorFault
from gm.judge.modules import ModuleErrors
from gm.judge.operators import SCREENED_STEPS, Screen
from gm.judge.optimizers import FusedSteps
from gm.judge.shadow import Gap, Shadow
from gm.judge.tape import Forcing, Tape
from gm.run.blame import Unavailable
from gm.run.decisions import Decisions, Replay
from gm.run.float64 import Float64
from gm.run.nudge import Perturbation
from gm.run.placement import placed
from gm.run.runner import Context, Runner
from gm.run.steps.progress import FirstSteps
from gm.run.trace.digest import Digest

Pass = Callable[[Sequence[Context]], Outputs]  # runs the model within what it is given
COMPARED_STEPS = 2  # the second shows what the first has learnt, and neither has had the time to drift


@dataclass(frozen=True)
class Examination:
    """What one real pass showed. A part that could not be examined is None, and `obstacle` says why."""

    decisions: Decisions
    operators: list[OperatorFault] | None
    modules: ModuleErrors | None
    obstacle: str | None = None
    # For each 16-bit kernel that the reference does not run, by its place: the smallest change of it that fails.
    kernels: dict[str, float] = field(default_factory=dict)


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
        self._examinations: dict[Flags, Examination] = {}
        self._replays: dict[Flags, Replayed | None] = {}
        self._digests: dict[Flags, str | None] = {}
        self._gaps: dict[Flags, list[Gap]] = {}

    def float64(self, flags: Flags, held: range | None = None) -> Float64:
        """Of the flags, only autocast changes what the model itself can see."""
        if (flags.autocast, held) not in self._float64:
            self._float64[flags.autocast, held] = Float64(self.runner, self.device, flags.autocast, held)
        return self._float64[flags.autocast, held]

    def examination(self, flags: Flags) -> Examination:
        if flags not in self._examinations:
            self._examinations[flags] = self.examine(
                functools.partial(self._real, flags), flags, Screen(thins=not self.runner.yields)
            )
        return self._examinations[flags]

    def examine(self, run: Pass, flags: Flags, screen: Screen | None = None) -> Examination:
        """Without a screen the operators are not judged, as when `run` only emulates a precision.

        Each call of a module is measured. Where that shows more than rounding, so are the operators that were left out.
        """
        tape, decisions, fused = Tape(), Decisions(), FusedSteps()
        operators = None

        def start(within: Sequence[Context]) -> Outputs:
            return run([FirstSteps(SCREENED_STEPS if screen else 1), *within])

        try:
            start([tape, decisions, *([fused, screen] if screen else [])])
            modules, obstacle = self._modules(tape, decisions, flags)
            if screen:
                doubted = screen.thinned - (modules.within_floor(flags.precision) if modules else set())
                closer = Screen(only=doubted)
                if doubted:
                    start([closer])
                operators = [*(closer.faults | screen.faults).values(), *fused.faults]
        except Unavailable as error:
            return Examination(decisions, None, None, str(error))
        return Examination(decisions, operators, modules, obstacle, self._kernels(screen, modules) if modules else {})

    def digest(self, flags: Flags) -> str | None:
        if flags not in self._digests:
            try:
                self._real(flags, [digest := Digest()])
                self._digests[flags] = digest.hexdigest()
            except Unavailable:
                self._digests[flags] = None
        return self._digests[flags]

    def gaps(self, flags: Flags) -> list[Gap]:
        """Of all the steps of the real run. It raises `Unavailable` if they cannot be followed."""
        if flags not in self._gaps:
            self._gaps[flags] = gaps_of(functools.partial(self._real, flags))
        return self._gaps[flags]

    def replayed(self, flags: Flags) -> Replayed | None:
        """None if the pass takes no decision, or float64 cannot follow it, as when a run has drifted away."""
        if flags not in self._replays:
            self._replays[flags] = None if self.runner.yields else self._replay(flags)
        return self._replays[flags]

    def moved(self, flags: Flags, perturbation: Perturbation, within: Sequence[Context] = ()) -> Outputs:
        """A real pass from other last bits."""
        move = perturbation.change()
        within = [placed(self.runner.parts, None, move), *within]
        return self.runner.again(flags, device=self.device, within=within, change=lambda _, tensor: move(tensor))

    def _modules(self, tape: Tape, decisions: Decisions, flags: Flags) -> tuple[ModuleErrors | None, str | None]:
        """Or why they cannot be examined."""
        forcing, float64 = Forcing(tape), self.float64(flags)
        try:
            float64.watched([FirstSteps(1), forcing, Replay(decisions.taken)])
        except Unavailable as error:
            return None, str(error)
        return forcing.errors(float64.run()), None

    def _replay(self, flags: Flags) -> Replayed | None:
        taken = self.examination(flags).decisions.taken
        try:
            return Replayed(*self.float64(flags).replaying(taken)) if taken else None
        except Unavailable:
            return None

    def _kernels(self, screen: Screen | None, modules: ModuleErrors) -> dict[str, float]:
        label = self.runner.parts.label
        in_modules = {f"a kernel in {label(name) or 'the model'}": least for name, least in modules.kernels().items()}
        return (screen.foreign if screen else {}) | in_modules

    def _real(self, flags: Flags, within: Sequence[Context]) -> Outputs:
        return self.runner.again(flags, device=self.device, within=within)


def gaps_of(run: Pass) -> list[Gap]:
    run([shadow := Shadow()])
    return shadow.gaps
