"""What a step starts from, in a user's terms. These say what differs first in a run that fails."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gm.run.dispatch import unobserved
from gm.run.steps.progress import Follower
from gm.run.stream import Crossing
from gm.run.trace.prints import BATCH, ROWS, STATE, USED_GRADIENT, WEIGHTS
from gm.run.trace.recorder import DEPTH
from gm.run.trace.steps import StepRecorder, projected
from gm.tensors.kinds import has_memory, widened
from gm.tensors.tree import tensors_in

_NO_SETTINGS = ("params", "foreach", "fused", "capturable", "differentiable", "initial_lr")  # these change no update


class Clues(Follower):
    """Each is a sum, so that the order of the weights and the parts of a batch make no difference."""

    recorder: StepRecorder

    def __init__(self) -> None:
        self._weighed_in = -1  # the step

    def module(self, crossing: Crossing, value: Any) -> Any:
        if crossing.caller is not None or crossing.leaving or self.progress.phase == "backward":
            return value
        given = [t for t in tensors_in(value, DEPTH) if has_memory(t) and t.ndim and not t.is_complex()]
        if given and torch.is_grad_enabled():
            with unobserved():
                for tensor in (each for each in given if len(each) == len(given[0]) and not each.requires_grad):
                    total = projected(widened(self.values.of(tensor)).sum(0))
                    self.recorder.note(BATCH, total)
                    self.recorder.note(ROWS, torch.full_like(total, tensor.numel()))
        return value

    def forward_ends(self, value: Any) -> None:
        if self._weighed_in != self.progress.step:
            self._weighed_in = self.progress.step
            for name, tensor in self.recorder.weights.compared().items():
                if (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)) and name in self.recorder.last_seen:
                    self.recorder.note(WEIGHTS, self.recorder.last_seen[name])

    def update_starts(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            for name, value in group.items():
                for at, number in enumerate(numbers := [] if name in _NO_SETTINGS else _numbers_in(value)):
                    self.recorder.note_setting(f"{name}[{at}]" if len(numbers) > 1 else name, number)
            for weight in group["params"]:
                self._note(USED_GRADIENT, weight.grad)
                state = optimizer.state.get(weight)
                for name, value in state.items() if isinstance(state, dict) else ():
                    self._note(f"{STATE}{name}", value)

    def _note(self, name: str, value: object) -> None:
        if isinstance(value, Tensor) and self.recorder.weights.can_read(value):
            self.recorder.note(name, self.recorder.project(value))


def _numbers_in(value: object) -> list[float]:
    items = value if isinstance(value, (tuple, list)) else [value]
    with unobserved():
        return [float(x) for x in items if isinstance(x, (int, float)) or (isinstance(x, Tensor) and x.numel() == 1)]
