"""Taking the steps of a form, with fingerprints of its gradients and updates, whether they are sharded or not."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from gm.run.gathering import gathered
from gm.run.model_parts import ModelParts
from gm.run.options import Options
from gm.run.steps.drive import Driver
from gm.run.steps.progress import FirstSteps
from gm.tensors.fingerprint import fingerprint


class Mark(NamedTuple):
    step: int
    kind: Literal["grad", "update"]
    name: str
    shape: tuple[int, ...]


Marks = dict[Mark, Tensor]  # the projections of each, in the order in which a step computes them
Parameters = Callable[[], Mapping[str, Tensor]]


def take(steps: Iterator[Any], device: torch.device, count: int | None = None) -> list[Any]:
    """What the steps yield. As for the eager run, backward passes and optimizers are outside of autocast."""
    return Driver(ModelParts(), Options(), device, [FirstSteps(count)] if count else []).take(steps)


def marked(steps: Iterator[Any], parameters: Parameters, marks: Marks) -> Iterator[Any]:
    """The same steps. Gradients are read when an optimizer uses them, so after any all-reduce of the user's own."""
    weights, gradients = _projections(parameters()), dict[str, tuple[tuple[int, ...], Tensor]]()

    def read_gradients(optimizer: torch.optim.Optimizer, *_: object) -> None:
        own = {id(each) for group in optimizer.param_groups for each in group["params"]}
        used = {name: t.grad for name, t in parameters().items() if id(t) in own and t.grad is not None}
        gradients.update(_projections(used))

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError):  # torch 1.13 has no such hook, and the updates serve
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            stack.callback(register_optimizer_step_pre_hook(read_gradients).remove)
        for step, value in enumerate(steps):
            marks |= {Mark(step, "grad", name, shape): row for name, (shape, row) in reversed(gradients.items())}
            before, weights = weights, _projections(parameters())
            for name, (shape, row) in weights.items():
                marks[Mark(step, "update", name, shape)] = row - before[name][1]
            gradients.clear()
            yield value


def _projections(tensors: Mapping[str, Tensor]) -> dict[str, tuple[tuple[int, ...], Tensor]]:
    with torch.no_grad():
        return {name: (tuple(t.shape), fingerprint(gathered(t))[1:].cpu()) for name, t in tensors.items()}
