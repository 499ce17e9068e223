"""The passes behind the deep checks. Each is made once, whether a check or a recording asks for it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from gm.compare.outputs import Outputs
from gm.deep.modules import Forcing, ModuleErrors, Tape
from gm.deep.operators import OperatorFault, Screen
from gm.environment.flags import Flags
from gm.run.blame import Unavailable
from gm.run.decisions import Decisions, Replay
from gm.run.float64 import Float64
from gm.run.runner import Context, Runner

Pass = Callable[[Sequence[Context]], Outputs]  # runs the model within what it is given


@dataclass(frozen=True)
class Examination:
    """What one real pass showed. A part that could not be examined is None, and `gap` says why."""

    decisions: Decisions
    operators: list[OperatorFault] | None
    modules: ModuleErrors | None
    gap: str | None = None
    # For each 16-bit kernel that the reference does not run, by its place: the smallest change of it that fails.
    kernels: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Replayed:
    """The result of a float64 pass that took a real pass's decisions."""

    outputs: Outputs
    tipped: str | None  # the first that it would have taken otherwise


class DeepPasses:
    """One model on one device."""

    _float64_kind = Float64

    def __init__(self, runner: Runner, device: torch.device) -> None:
        self.runner, self.device = runner, device
        self._float64: dict[torch.dtype | None, Float64] = {}
        self._examinations: dict[Flags, Examination] = {}
        self._replays: dict[Flags, Replayed | None] = {}

    def float64(self, flags: Flags) -> Float64:
        """Of the flags, only autocast changes what the model itself can see."""
        if flags.autocast not in self._float64:
            self._float64[flags.autocast] = self._float64_kind(self.runner, self.device, flags.autocast)
        return self._float64[flags.autocast]

    def examination(self, flags: Flags) -> Examination:
        if flags not in self._examinations:
            self._examinations[flags] = self.examine(functools.partial(self._real, flags), flags, Screen())
        return self._examinations[flags]

    def examine(self, run: Pass, flags: Flags, screen: Screen | None = None) -> Examination:
        """Without a screen the operators are not judged, as when `run` only emulates a precision."""
        tape, decisions, operators = Tape(), Decisions(), None
        try:
            run([tape, decisions, *filter(None, [screen])])
            operators = screen.faults(run) if screen else None
            forcing, float64 = Forcing(tape), self.float64(flags)
            float64.again([forcing, Replay(decisions)])
        except Unavailable as error:
            return Examination(decisions, operators, None, str(error))
        modules = forcing.errors(float64.run())
        return Examination(decisions, operators, modules, kernels=self._kernels(screen, modules))

    def replayed(self, flags: Flags) -> Replayed | None:
        """None if the pass takes no decision, or float64 cannot follow it."""
        if flags not in self._replays:
            self._replays[flags] = self._replay(self.examination(flags).decisions, flags)
        return self._replays[flags]

    def _replay(self, decisions: Decisions, flags: Flags) -> Replayed | None:
        replay = Replay(decisions)
        try:
            outputs = self.float64(flags).again([replay]) if decisions.taken else None
        except Unavailable:
            return None
        return Replayed(outputs.without_scores(), replay.tipped) if outputs else None

    def _kernels(self, screen: Screen | None, modules: ModuleErrors) -> dict[str, float]:
        label = self.runner.parts.label
        in_modules = {f"a kernel in {label(name) or 'the model'}": least for name, least in modules.kernels().items()}
        return (screen.foreign if screen else {}) | in_modules

    def _real(self, flags: Flags, within: Sequence[Context]) -> Outputs:
        return self.runner.again(flags, device=self.device, within=within)
