"""What a step starts from, in a user's terms. These say what differs first in a run that fails."""

from __future__ import annotations

from collections import defaultdict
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
                    (total,) = projected([widened(self.values.of(tensor)).sum(0)])
                    self.recorder.note(BATCH, [total])
                    self.recorder.note(ROWS, [torch.full_like(total, tensor.numel())])
        return value

    def forward_ends(self, value: Any) -> None:
        if self._weighed_in != self.progress.step:
            self._weighed_in = self.progress.step
            held, seen = self.recorder.weights.compared().items(), self.recorder.last_seen
            names = (name for name, tensor in held if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter))
            self.recorder.note(WEIGHTS, [seen[name] for name in names if name in seen])

    def update_starts(self, optimizer: Optimizer) -> None:
        used = defaultdict[str, list[Tensor]](list)
        for group in optimizer.param_groups:
            for name, value in group.items():
                for at, number in enumerate(numbers := [] if name in _NO_SETTINGS else _numbers_in(value)):
                    self.recorder.note_setting(f"{name}[{at}]" if len(numbers) > 1 else name, number)
            for weight in group["params"]:
                state = optimizer.state.get(weight)
                own = {f"{STATE}{name}": value for name, value in state.items()} if isinstance(state, dict) else {}
                for name, value in ({USED_GRADIENT: weight.grad} | own).items():
                    if isinstance(value, Tensor) and self.recorder.weights.can_read(value):
                        used[name].append(value)
        for name, tensors in used.items():
            self.recorder.note(name, self.recorder.project(tensors))


def _numbers_in(value: object) -> list[float]:
    items = value if isinstance(value, (tuple, list)) else [value]
    with unobserved():
        return [float(x) for x in items if isinstance(x, (int, float)) or (isinstance(x, Tensor) and x.numel() == 1)]
