"""The outputs of the models that a script calls between its steps. No gradient speaks for those.

An evaluation is the mean over the rows of each call's tensor, so that their order and their batch size make no
difference. Between two scripts it is left out, with a warning, if only one makes it, if it is padded otherwise, or if
other batches or a sampler's padding may explain another number of rows.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gm.run.dispatch import unobserved
from gm.run.steps.progress import Follower
from gm.run.trace.prints import Evaluation
from gm.run.trace.recorder import DEPTH
from gm.run.trace.steps import projected
from gm.tensors.kinds import has_memory, widened
from gm.tensors.masks import MASK, ONLY_MASKS
from gm.tensors.tree import tensors_in


@dataclass
class _Output:
    step: int
    summary: Evaluation
    is_trained: bool = False


class Evaluations(Follower):
    """One tensor stands for each output of an outermost module: the first that has rows, or else the first."""

    def __init__(self) -> None:
        self._outputs: list[_Output] = []

    def returned(self, value: Any) -> None:
        tensors = [t for t in tensors_in(value, DEPTH) if t.is_floating_point() and has_memory(t) and t.numel()]
        if not tensors or self.progress.phase == "backward" or _is_in_a_function():
            return
        with unobserved():
            rows = widened(self.values.of(next((t for t in tensors if t.ndim), tensors[0])).detach())
            # Low values would drown the others. Their logarithm does not, and still shows a relative change.
            rows = torch.atleast_1d(torch.where(rows <= MASK, rows.abs().log(), rows).masked_fill(_is_mask(rows), 0))
            total = torch.cat(projected([rows.sum(0), rows.abs().sum(0)]))  # the first may cancel
        self._outputs.append(output := _Output(self.progress.step, Evaluation(total, len(rows), rows.numel())))
        for tensor in (each for each in tensors if each.grad_fn is not None):
            tensor.register_hook(functools.partial(_note_gradient, output))

    def by_step(self) -> dict[int, Evaluation]:
        """After the run."""
        found: dict[int, list[Evaluation]] = {}
        for output in (each for each in self._outputs if not each.is_trained):
            found.setdefault(output.step, []).append(output.summary)
        return {step: Evaluation.of(parts) for step, parts in found.items()}


def _is_mask(values: Tensor) -> Tensor:
    """Whatever else the tensor holds, since a batch may be split in any way. The last is float16's lowest value."""
    return (values < ONLY_MASKS) | ((values - torch.finfo(torch.float16).min).abs() < 1)


def _note_gradient(output: _Output, _: Tensor) -> None:
    output.is_trained = True


def _is_in_a_function() -> bool:
    """In the `forward` of an `autograd.Function`, such as a checkpoint's, which will call the module again."""
    is_outside = getattr(torch._C, "_is_fwd_grad_enabled", lambda: True)  # torch 1.13 cannot tell
    return not is_outside() and not torch.is_inference_mode_enabled()
