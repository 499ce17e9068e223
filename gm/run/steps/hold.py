"""Taking the chaos out of a run, so that its last steps can be checked as sharply as its first."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from gm.run.steps.progress import Follower
from gm.tensors.kinds import has_memory, is_inexact
from gm.tensors.tree import tensors_in

_DEPTH = 2  # of the containers that a loop keeps its state in, such as a pair of position and momentum


class Hold(Follower):
    """Each of these steps starts from the state that the first of them had, so no difference can grow.

    The state is the weights. In a run that does not train, it is also the tensors that the loop holds or yields.
    """

    def __init__(self, steps: range) -> None:
        self._steps, self._trains = steps, False
        self._held: dict[Hashable, Tensor] = {}

    def backward_ends(self, gradients: Any) -> None:
        self._trains |= bool(gradients)

    def between_steps(self, steps: Iterator[Any], value: Any) -> bool:
        following = self.progress.step + 1
        if following not in self._steps:
            return False
        with torch.no_grad():
            for name, tensor in self._state(steps, value).items():
                if following == self._steps.start:
                    self._held[name] = self.values.of(tensor).detach().clone()
                elif name in self._held and self._held[name].shape == tensor.shape:
                    self.values.assign(tensor, self._held[name])
        return following > self._steps.start

    def _state(self, steps: Iterator[Any], value: Any) -> dict[Hashable, Tensor]:
        """A single number in a variable is mostly the time, which has to go on."""
        assert self.progress.weights is not None
        found: dict[Hashable, Tensor] = dict(self.progress.weights.all().items())
        for name, held in () if self._trains else (*_variables_of(steps), (None, value)):
            own = (each for each in tensors_in(held, _DEPTH) if has_memory(each) and 0 not in each.stride())
            found |= {(name, at): each for at, each in enumerate(own) if name is None or each.numel() > 1}
        return {name: tensor for name, tensor in found.items() if is_inexact(tensor)}


def _variables_of(steps: Any) -> Iterator[tuple[Hashable, Any]]:
    while frame := getattr(steps, "gi_frame", None):
        yield from (((frame.f_code, name), value) for name, value in frame.f_locals.items())
        steps = steps.gi_yieldfrom
