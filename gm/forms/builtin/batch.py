"""Data parallelism: each rank takes its part of the batch, and all get the whole output.

The gradient of a rank's part is multiplied by the number of ranks, so that their average is that of the whole batch.

The split is first tried on the eager model. If it changes the result, as BatchNorm and dropout do in training, every
rank runs the whole batch, with a warning.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch import distributed as dist

from gm.environment.flags import autocast
from gm.forms.builtin.wrapping import as_module, in_place, yields
from gm.forms.copying import copy_of
from gm.forms.engine import Caveat
from gm.forms.source import Model
from gm.run.inputs import Inputs
from gm.run.model_parts import ModelParts
from gm.run.state import State
from gm.tensors.kinds import widened
from gm.tensors.tree import mapped, tensors_in

Merge = int | Literal["first", "mean", "sum"]  # a number is the axis along which the parts are joined
_BATCH_AXES = (0, 1)  # torch's recurrent and attention layers have the batch second
# Of an output's largest value. In float64 another batch size moves it by 1e-15, and by 1e-7 through a float32 cast.
_SAME = 1e-6
_UNSPLIT = (
    "Every rank ran the whole batch, so a gradient that is never synchronised would pass. To be split, a batch needs "
    "an item for each rank, along the first or second axis, and its items must not affect each other."
)


@dataclass(frozen=True)
class _Split:
    axis: int
    merges: list[Merge]  # for each tensor of the output


def data_parallel(model: Model, wrap: Callable[[nn.Module], Model]) -> Model:
    """`wrap` makes a module average its gradients over the ranks."""
    if yields(model):
        return in_place(model, lambda module: _over_ranks(module, copy_of(module, torch.float64), wrap))
    for tensor in ModelParts.of(model).loose.values():
        if tensor.requires_grad:  # no module holds it, so `wrap` does not see it
            tensor.register_hook(_averaged)
    return _over_ranks(as_module(model), as_module(copy_of(model, torch.float64)), wrap)


def _over_ranks(module: nn.Module, twin: nn.Module, wrap: Callable[[nn.Module], Model]) -> Model:
    """`twin` is a plain copy in float64, on which splits are tried."""
    wrapped, splits = wrap(module), dict[tuple[Any, ...], _Split | None]()

    def call(*args: Any, **kwargs: Any) -> Any:
        inputs, modes = Inputs(args, kwargs), [each.training for each in module.modules()]
        kind = (*modes, *(tensor.shape for tensor in inputs.tensors().values()))
        if kind not in splits:
            for each, mode in zip(twin.modules(), modes, strict=False):
                each.training = mode
            splits[kind] = _find_split(twin, inputs)
        if (split := splits[kind]) is None:
            warnings.warn(_UNSPLIT, Caveat, stacklevel=1)
            return wrapped(*args, **kwargs)
        part = _part(inputs.map(lambda _, tensor: _shared(tensor)), split.axis, dist.get_rank())
        return _joined(wrapped(*part.args, **part.kwargs), split.merges)

    return call


def _find_split(twin: Model, inputs: Inputs) -> _Split | None:
    """A split that leaves the eager model's result as it is. Any other would put the blame on the form."""
    wide = inputs.map(lambda _, tensor: tensor.detach().double() if tensor.is_floating_point() else tensor)
    device = next((tensor.device for tensor in wide.tensors().values()), torch.device("cpu"))
    parts_of_twin = ModelParts.of(twin, (*inputs.args, *inputs.kwargs.values()))
    state = State.capture(parts_of_twin, parts_of_twin.reach(), device, None)

    def run(given: Inputs) -> list[Tensor]:
        given = given.map(lambda _, tensor: tensor.clone())
        try:
            with torch.no_grad(), autocast(device, None):
                return list(tensors_in(twin(*given.args, **given.kwargs)))
        finally:
            state.restore()

    for axis in (axis for axis in _BATCH_AXES if _batch_size(wide, axis) >= dist.get_world_size()):
        try:
            whole, parts = run(wide), [run(_part(wide, axis, rank)) for rank in range(dist.get_world_size())]
            merges = [_merge_for(tensor, own) for tensor, *own in zip(whole, *parts, strict=True)]
        except Exception:  # that axis is no batch
            continue
        if None not in merges:
            return _Split(axis, [merge for merge in merges if merge is not None])
    return None


def _batch_size(inputs: Inputs, axis: int) -> int:
    return next((tensor.shape[axis] for tensor in inputs.tensors().values() if tensor.ndim > axis), 0)


def _part(inputs: Inputs, axis: int, rank: int) -> Inputs:
    size = _batch_size(inputs, axis)

    def cut(_: str, tensor: Tensor) -> Tensor:
        is_batch = tensor.ndim > axis and tensor.shape[axis] == size
        return tensor.tensor_split(dist.get_world_size(), axis)[rank].contiguous() if is_batch else tensor

    return inputs.map(cut)


def _merge_for(whole: Tensor, parts: Sequence[Tensor]) -> Merge | None:
    longer = [axis for axis, (a, b) in enumerate(zip(whole.shape, parts[0].shape, strict=False)) if a != b]
    merges: Sequence[Merge] = longer[:1] or ("first", "mean", "sum")
    size = float(widened(whole).nan_to_num(0, 0, 0).abs().max()) if whole.numel() else 0.0
    for merge in merges:
        if merge == "first" and not all(torch.equal(part, parts[0]) for part in parts):
            continue
        merged = _merged(parts, merge)
        if merged.shape == whole.shape and torch.allclose(widened(merged), widened(whole), 0, _SAME * size, True):
            return merge
    return None


def _merged(parts: Sequence[Tensor], merge: Merge) -> Tensor:
    if isinstance(merge, int):
        return torch.cat(list(parts), merge)
    total = parts[0] if merge == "first" else torch.stack(list(parts)).sum(0)
    return total / len(parts) if merge == "mean" else total


def _joined(value: Any, merges: Sequence[Merge]) -> Any:
    rank, count, own = dist.get_rank(), dist.get_world_size(), list(tensors_in(value))
    everyones: list[Any] = [None] * count
    dist.all_gather_object(everyones, [tensor.detach().to("cpu", copy=True) for tensor in own])
    whole = {}
    for tensor, merge, *theirs in zip(own, merges, *everyones, strict=True):
        if merge != "first":
            parts = [part.to(tensor.device) for part in theirs]
            parts[rank] = _with_hook(tensor, lambda gradient: gradient * count)
            whole[id(tensor)] = _merged(parts, merge)
    return mapped(lambda leaf: whole.get(id(leaf), leaf), value)


def _shared(tensor: Tensor) -> Tensor:
    """An input is on every rank, as a parameter is, so its gradient is averaged too."""
    return _with_hook(tensor, _averaged)


def _with_hook(tensor: Tensor, hook: Callable[[Tensor], Tensor]) -> Tensor:
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    own = tensor.clone()
    own.register_hook(lambda gradient: None if gradient is None else hook(gradient))
    return own


def _averaged(gradient: Tensor) -> Tensor:
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, gradient.cpu())
    return _merged(everyones, "mean").to(gradient.device)
