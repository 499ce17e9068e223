"""The passes behind the deep checks. Each is made once, whether a check or a recording asks for it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from gm.compare.outputs import Outputs
from gm.deep.modules import Forcing, ModuleErrors, Tape
from gm.deep.operators import OperatorFault, Screen
from gm.environment.flags import Flags
from gm.run.decisions import Decisions, Replay
from gm.run.float64 import Float64, Unavailable, brief
from gm.run.runner import Context, Runner

Pass = Callable[[Sequence[Context]], Outputs]  # runs the model within what it is given


@dataclass(frozen=True)
class Examination:
    """What one real pass showed. A part that could not be examined is None, and `gap` says why."""

    decisions: Decisions
    operators: list[OperatorFault] | None
    modules: ModuleErrors | None
    gap: str | None = None


@dataclass(frozen=True)
class Replayed:
    """The result of a float64 pass that took a real pass's decisions."""

    outputs: Outputs
    tipped: str | None  # the first that it would have taken otherwise


class DeepPasses:
    """One model on one device."""

    def __init__(self, runner: Runner, device: torch.device) -> None:
        self.runner, self.device = runner, device
        self.float64 = Float64(runner, device)
        self._examinations: dict[Flags, Examination] = {}
        self._replays: dict[Flags, Replayed | None] = {}

    def examination(self, flags: Flags) -> Examination:
        if flags not in self._examinations:
            self._examinations[flags] = self.examine(functools.partial(self._real, flags), Screen())
        return self._examinations[flags]

    def examine(self, run: Pass, screen: Screen | None = None) -> Examination:
        """Without a screen the operators are not judged, as when `run` only emulates a precision."""
        tape, decisions, operators = Tape(), Decisions(), None
        try:
            run([tape, decisions, *filter(None, [screen])])
            operators = screen.faults(run) if screen else None
            if not tape.is_whole:
                raise Unavailable("what its modules compute does not fit in memory")
            forcing = Forcing(tape)
            self.float64.again([forcing, Replay(decisions)])
        except Exception as error:  # whatever the model cannot do under this check, the others serve
            return Examination(decisions, operators, None, brief(error))
        return Examination(decisions, operators, forcing.errors())

    def replayed(self, flags: Flags) -> Replayed | None:
        """None if the pass takes no decision, or float64 cannot follow it."""
        if flags not in self._replays:
            self._replays[flags] = self._replay(self.examination(flags).decisions)
        return self._replays[flags]

    def _replay(self, decisions: Decisions) -> Replayed | None:
        replay = Replay(decisions)
        try:
            return Replayed(self.float64.again([replay]), replay.tipped) if decisions.taken else None
        except Exception:
            return None

    def _real(self, flags: Flags, within: Sequence[Context]) -> Outputs:
        return self.runner.again(flags, device=self.device, within=within)
