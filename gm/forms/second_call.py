"""Other values for a model's inputs, which keep to whatever the model may take for granted of the first ones."""

from __future__ import annotations

import torch
from torch import Tensor

from gm.run.inputs import Inputs
from gm.tensors.kinds import has_memory, is_float8, is_opaque

_SHARE = 0.25  # of another item: that moves a result by more than the limit of bfloat16


def with_other_values(inputs: Inputs) -> Inputs:
    is_alone = len(inputs.tensors()) == 1

    def changed(_: str, tensor: Tensor) -> Tensor:
        if not has_memory(tensor) or is_opaque(tensor.dtype) or is_float8(tensor) or not tensor.numel():
            return tensor
        values = tensor.detach()
        is_whole = not values.is_complex() and not (
            values.is_floating_point() and values.nan_to_num(0, 0, 0).frac().any()
        )
        other = _reordered(values, is_alone) if is_whole else _mixed(values)
        return torch.empty_like(values).copy_(other).requires_grad_(tensor.requires_grad)

    return inputs.map(changed)


def _reordered(values: Tensor, is_alone: bool) -> Tensor:
    """Tokens and labels. Beside other inputs, a mask stays as it is, and so do rising offsets and positions."""
    if not values.ndim or (not is_alone and len(values.unique()) <= 2):
        return values
    if is_alone or not _is_rising(values, -1):
        return values.roll(1, -1) if values.shape[-1] > 1 else values.roll(1, 0)
    return values.roll(1, 0) if values.ndim > 1 else values


def _mixed(values: Tensor) -> Tensor:
    """A mixture of items is in their range, sums to one if they do, and has its corners in their order."""
    axis = next((axis for axis, extent in enumerate(values.shape) if extent > 1), None)
    if axis is None:
        return values * (1 - _SHARE)
    other = values.narrow(axis, 0, 1) if not values.is_complex() and _is_rising(values, axis) else values.roll(1, axis)
    mixed = (1 - _SHARE) * values + _SHARE * other
    return torch.where(mixed.isfinite(), mixed, values)


def _is_rising(values: Tensor, axis: int) -> bool:
    count = values.shape[axis] - 1
    return bool((values.narrow(axis, 1, count) >= values.narrow(axis, 0, count)).all())
