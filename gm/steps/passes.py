"""The passes behind the deep checks of a run. Only the reference follows it to its end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gm.compare.outputs import Outputs
from gm.deep.modules import Forcing, Tape
from gm.deep.operators import Screen
from gm.deep.passes import DeepPasses, Examination, Pass
from gm.environment.flags import Flags
from gm.run.blame import Unavailable
from gm.run.decisions import Decisions, Replay
from gm.run.float64 import Float64
from gm.run.runner import Context, Runner
from gm.run.steps.prints import Prints, StepOutputs
from gm.run.steps.progress import Dating, FirstForward, FirstSteps
from gm.schema import Phase
from gm.steps.fused import FusedSteps
from gm.steps.rounding import rounding_errors
from gm.steps.ties import Ties

# The first step makes an optimizer's state and the second uses it. A GradScaler or a warm-up may skip one.
_JUDGED_STEPS = 3
COMPARED_STEPS = 2  # the second shows what the first has learnt, and neither has had the time to drift


@dataclass(frozen=True)
class StepExamination(Examination):
    phases: dict[Phase, float] = field(default_factory=dict)  # the rounding error of the gradients and the updates


class StepFloat64(Float64):
    """Its plain pass keeps decisions by step."""

    ties: Ties

    def _pass(self, way: Any, within: Sequence[Context], *args: Any, **kwargs: Any) -> Any:
        if kept := next((each for each in within if isinstance(each, Decisions)), None):
            self.ties = Ties()
        outputs = super()._pass(way, [self.ties if each is kept else each for each in within], *args, **kwargs)
        if kept:
            kept.depend_on_dtypes = any(step.others.depend_on_dtypes for step in self.ties.steps)
        return outputs


class StepPasses(DeepPasses):
    _float64_kind = StepFloat64

    def float64(self, flags: Flags) -> StepFloat64:
        found = super().float64(flags)
        assert isinstance(found, StepFloat64)
        return found

    def examine(self, run: Pass, flags: Flags, screen: Screen | None = None) -> Examination:
        """Modules are judged in the first forward pass: after it, the weights are no longer those of float64."""
        tape, decisions, ties, fused, operators = Tape(), Decisions(), Ties(), FusedSteps(), None

        def first(within: Sequence[Context]) -> Outputs:
            return run([FirstSteps(_JUDGED_STEPS if screen else COMPARED_STEPS), Dating(), *within])

        try:
            real = first([FirstForward(tape), FirstForward(decisions), ties, *([fused, screen] if screen else [])])
            operators = [*screen.faults(first), *fused.faults] if screen else None
            forcing, float64 = Forcing(tape), self.float64(flags)
            float64.again([FirstSteps(1), FirstForward(forcing), FirstForward(Replay(decisions))])
            exact = float64.again([FirstSteps(COMPARED_STEPS), Ties(ties.steps)])
        except Unavailable as error:
            return StepExamination(decisions, operators, None, str(error))
        phases, modules = rounding_errors(prints_of(real), prints_of(exact)), forcing.errors(float64.run())
        return StepExamination(decisions, operators, modules, kernels=self._kernels(screen, modules), phases=phases)

    def replayed(self, flags: Flags) -> None:
        """A run needs no tie to excuse its drift."""


def passes_of(runner: Runner, device: torch.device) -> DeepPasses:
    """For a runner that has made its first pass, and so knows whether the model yields."""
    return StepPasses(runner, device) if runner.yields else DeepPasses(runner, device)


def prints_of(outputs: Outputs) -> Prints:
    assert isinstance(outputs, StepOutputs)
    return outputs.prints
