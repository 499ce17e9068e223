"""Fresh models for forms to convert. A conversion may change its model for good, so none gets the eager one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gm.cases.build import made
from gm.cases.declare import Case
from gm.environment.flags import Flags
from gm.forms.copying import copy_of, overlap
from gm.forms.engine import Tapping
from gm.run.inputs import Inputs
from gm.run.model_parts import ModelParts
from gm.run.nudge import Perturbation
from gm.run.placement import placed
from gm.run.settings import by_default, setting
from gm.tensors.kinds import copy_on, widened_to

Model = Callable[..., Any]
Source = Callable[[], tuple[Model, object]]  # gives a model of its own each time, and the inputs


@dataclass(frozen=True)
class Conditions:
    """How one fresh model is prepared and run."""

    flags: Flags
    dtype: torch.dtype | None = None  # that narrower weights and inputs are widened to
    move: Perturbation | None = None
    tapping: Tapping | None = None
    no_grad: bool = False  # even if the case has a backward pass
    is_second: bool = False  # the result is that of a second call, with other values
    keeps_gradients: bool = False  # of a run's first step, whole
    held: range | None = None  # the steps of a chaotic run that all start from one state


@dataclass
class CaseSource:
    """Builds a case again. One that hands out the same model each time has that copied."""

    case: Case
    is_shared: bool | None = None  # None until a build has been set against `eager`
    eager: ModelParts | None = None

    def __call__(self) -> tuple[Model, object]:
        model, inputs = made(self.case)
        if self.is_shared is None:
            self.is_shared = self.eager is None or overlap(ModelParts.of(model), self.eager)
        return _uncompiled(copy_of(model) if self.is_shared else model), inputs


def given_source(model: Model, inputs: object) -> Source:
    """Generators and other objects among the inputs are not copied: the caller rewinds them."""
    return lambda: (_uncompiled(copy_of(model)), inputs)


@contextlib.contextmanager
def prepared(source: Source, conditions: Conditions, device: torch.device) -> Iterator[tuple[Model, object]]:
    """A fresh model and a copy of its inputs, nested as the case gave them, on a device."""
    model, given = source()
    parts, move = ModelParts.of(model, given), conditions.move.change() if conditions.move else None
    with placed(parts, device, functools.partial(widened_to, conditions.dtype)), _as_wide_as(conditions.dtype):
        inputs = Inputs.of(given).map(lambda _, x: widened_to(conditions.dtype, copy_on(x, device)), device)
        wanted = {path for path, tensor in Inputs.of(given).tensors().items() if tensor.requires_grad}
        inputs = inputs.map(lambda path, x: (move(x) if move else x).requires_grad_(path in wanted))
        for tensor in parts.state().values():
            if move and isinstance(tensor, nn.Parameter):
                tensor.data.copy_(move(tensor.data))
        yield (
            model,
            inputs.kwargs if isinstance(given, Mapping) else inputs.args if type(given) is tuple else inputs.args[0],
        )


@contextlib.contextmanager
def _as_wide_as(dtype: torch.dtype | None) -> Iterator[None]:
    """`.float()` is how a model asks for enough bits, as before its loss. In a float64 copy it would take some away."""
    is_wider = dtype == torch.float64
    with by_default(dtype), setting(Tensor, "float", Tensor.double) if is_wider else contextlib.nullcontext():
        yield


def _uncompiled(model: Model) -> Model:
    return getattr(model, "_orig_mod", model)
