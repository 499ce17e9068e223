"""The backward pass that `backward=True` adds to a model's call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from gm.errors import UsageError
from gm.run.blame import theirs
from gm.run.kernels.nodes import is_accumulator
from gm.tensors import portable_rng
from gm.tensors.tree import flatten


def gradients_of(
    value: object, tensors: dict[str, Tensor], upstream: Callable[[str, Tensor], Tensor]
) -> dict[str, Tensor]:
    """Gradients of a fixed random weighting of the outputs. Those of their plain sum vanish behind a softmax."""
    outputs = {path: t for path, t in flatten(value).leaves.items() if isinstance(t, Tensor) and t.requires_grad}
    wanted = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    known = set(map(id, wanted.values()))
    others = (each for each in _parameters_behind(outputs.values()) if id(each) not in known)
    wanted |= {f"(parameter {number})": each for number, each in enumerate(others)}
    if torch.is_inference_mode_enabled():
        raise UsageError("`backward=True` needs gradients, and this runs in `torch.inference_mode()`. Move it out.")
    if not outputs or not wanted:
        raise UsageError("`backward=True` needs an output that depends on a parameter or a floating-point input.")
    before = {name: tensor.grad for name, tensor in wanted.items() if tensor.is_leaf}
    try:
        for tensor in wanted.values():
            tensor.retain_grad()
            tensor.grad = None
        # As training does. A reentrant checkpoint refuses `torch.autograd.grad`.
        theirs(torch.autograd.backward, [*outputs.values()], [upstream(*each) for each in outputs.items()])
        return {name: tensor.grad for name, tensor in wanted.items() if tensor.grad is not None}
    finally:
        for name, gradient in before.items():
            wanted[name].grad = gradient


def _parameters_behind(outputs: Iterable[Tensor]) -> Iterator[Tensor]:
    """They need not be the model's: a module may be an input, or an attribute of a Python module."""
    nodes: list[Any] = [each.grad_fn for each in outputs]
    seen: set[Any] = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += (following for following, _ in node.next_functions)
            if is_accumulator(node) and isinstance(node.variable, torch.nn.Parameter):
                yield node.variable


def weighting(path: str, output: Tensor) -> Tensor:
    """Multiples of 1/64 in [-1, 1), which every dtype holds exactly. A scalar is a loss, and gets 1."""
    if output.numel() == 1:
        return torch.ones_like(output)
    steps = (portable_rng.words(f"gradient of {path}", output.numel()) >> 25).astype("int16") - 64
    return torch.from_numpy(steps).to(output.device, output.dtype).view(output.shape) / 64
