"""How far a run has come, and the interceptors that go by that. A pass that is no run is all in step 0."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gm.run.steps.weights import Weights
from gm.run.stream import Interceptor
from gm.schema import Phase, Site


@dataclass
class Progress:
    weights: Weights | None = None  # None if the pass is no run
    step: int = 0
    phase: Phase = "forward"  # `update` lasts from a backward pass or an optimizer's step to the next call of a module
    is_scaled: bool = False  # a GradScaler has multiplied a loss
    scale: float = 1.0  # by this, since the last backward pass

    def site(self, module: str | None) -> Site:
        return Site(step=self.step if self.weights else None, phase=self.phase, module=module)


class Follower(Interceptor):
    """An interceptor that is told how far the run has come."""

    progress = Progress()  # each run sets its own

    def forward_ends(self, value: Any) -> None:
        """`value` is what is about to be differentiated, or what a step has yielded."""

    def backward_ends(self, gradients: Mapping[str, Tensor]) -> None:
        """`gradients` are those of the weights, by name."""

    def update_starts(self, optimizer: Optimizer) -> None:
        """It is about to step."""

    def step_ends(self, value: Any) -> None:
        """`value` is what the step has yielded, or else its loss or its module's output, or the run's result."""

    def run_ends(self) -> None:
        """After all that follows the last step, which has counted as the start of one more."""

    def between_steps(self, steps: Iterator[Any], value: Any) -> bool:
        """All of a step has been kept. Returns whether this has changed the weights."""
        return False


class FirstSteps(Follower):
    """Ends the run after `count` steps."""

    def __init__(self, count: int) -> None:
        self.count = count
