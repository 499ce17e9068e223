"""Taking the steps of a form, whose weights may be wrapped or sharded."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gm.forms.naming import parameters_of
from gm.forms.source import Model
from gm.run.model_parts import ModelParts
from gm.run.options import Options
from gm.run.steps.drive import Driver, StepEnd, checked_part_of
from gm.run.steps.progress import Follower
from gm.run.steps.weights import Weights
from gm.run.trace.prints import Prints
from gm.tensors.kinds import dense


class FormWeights(Weights):
    """The parameters under their eager names."""

    read_at_update = True  # so after any all-reduce of the user's own

    def __init__(self, models: Sequence[Model], shapes: Mapping[str, torch.Size]) -> None:
        super().__init__(ModelParts())
        self._models, self._shapes = models, shapes

    def all(self) -> dict[str, Tensor]:
        return parameters_of(self._models, self._shapes)

    def compared(self) -> dict[str, Tensor]:
        """A parameter that was split by hand has another shape, and shows only in what later steps yield."""
        return {name: tensor for name, tensor in self.all().items() if tensor.shape == self._shapes[name]}

    def can_read(self, tensor: Tensor) -> bool:
        return True


class FirstGradients(Follower):
    """Keeps those of the first backward pass that does not overflow. Later ones come from weights that have drifted."""

    def __init__(self) -> None:
        self.kept: dict[str, Tensor] = {}

    def backward_ends(self, gradients: Mapping[str, Tensor]) -> None:
        if not self.kept:
            own = {name: dense(each).detach().cpu() / self.progress.scale for name, each in gradients.items()}
            if not self.progress.is_scaled or all(each.isfinite().all() for each in own.values()):
                self.kept = own


def take(
    end: StepEnd, call: Callable[[], object], device: torch.device, weights: Weights, followers: Sequence[Follower]
) -> tuple[Any, Prints]:
    """What the run gives. As for the eager run, backward passes and optimizers are outside of autocast."""
    driver = Driver(end, weights, Options(), device, followers)
    return checked_part_of(driver.take(call)), driver.prints()
