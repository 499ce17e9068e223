"""Other values for a model's inputs, which keep to whatever the model may take for granted of the first ones."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from gm.run.inputs import Inputs
from gm.tensors.kinds import comparable, has_memory, is_float8, is_inexact, is_opaque, widened

_SHARE = 0.25  # of another item: that moves a result by more than the limit of bfloat16
_SAME_LENGTH = 0.02  # of unit vectors, in bfloat16 too


def with_other_values(inputs: Inputs) -> Inputs:
    tensors = inputs.tensors()
    is_turned = _should_turn(tensors)
    return inputs.map(lambda _, tensor: _changed(tensor, len(tensors) == 1, is_turned))


def left_as_they_are(tensors: Mapping[str, Tensor], is_turned: bool | None = None) -> list[str]:
    """The paths of the inputs that get no other values, apart from factors of one."""
    is_turned = _should_turn(tensors) if is_turned is None else is_turned
    plain = ((path, each) for path, each in tensors.items() if _can_change(each) and not (each == 1).all())
    return [path for path, each in plain if torch.equal(_changed(each, len(tensors) == 1, is_turned), each)]


def _should_turn(tensors: Mapping[str, Tensor]) -> bool:
    """Whether to move each item of a batch to the next place. Masks and labels then change, and still fit."""
    own = [each for each in tensors.values() if each.ndim]
    if not all(map(_can_change, own)) or len({len(each) for each in own}) != 1 or any(map(_is_in_order, own)):
        return False
    return len(left_as_they_are(tensors, True)) < len(left_as_they_are(tensors, False))


def _is_in_order(tensor: Tensor) -> bool:
    """As offsets and sorted lengths are, and the rows of a causal mask."""
    if tensor.ndim == 2 and len(tensor) == tensor.shape[1] and not tensor.is_complex():
        return _kinds(tensor) == 2 and _kinds(tensor[tuple(torch.tril_indices(*tensor.shape))]) == 1
    if tensor.ndim != 1 or is_inexact(tensor) or (values := comparable(tensor).long()).max() <= 1:
        return False
    return bool((values.diff() >= 0).all() or (values.diff() <= 0).all())


def _can_change(tensor: Tensor) -> bool:
    return has_memory(tensor) and not is_opaque(tensor.dtype) and not is_float8(tensor) and tensor.numel() > 0


def _changed(tensor: Tensor, is_alone: bool, is_turned: bool) -> Tensor:
    if not _can_change(tensor):
        return tensor
    values = tensor.detach()
    if values.ndim > 1 and values.shape[-1] > 1 and not is_inexact(values) and not is_alone and (values == 1).all():
        other = values.clone()
        other[..., -1] = 0  # a mask that hides nothing then has padding
    elif not values.is_complex() and _kinds(values) == 2 and values.max() <= 1 and not _has_fractions(values):
        other = values.roll(1) if is_alone else values  # a mask has to fit the other inputs
    elif is_inexact(values):
        other = _mixed(values)
    else:
        other = _lowered(comparable(values).long(), is_alone)
    other = other.roll(1, 0) if is_turned and other.ndim else other
    return torch.empty_like(values).copy_(other).requires_grad_(tensor.requires_grad)


def _mixed(values: Tensor) -> Tensor:
    """A mixture of items is in their range, sums to one if they do, and has its corners in their order."""
    if not values.any():  # a state that starts empty
        return _SHARE * torch.arange(values.numel(), device=values.device).float().sin().abs().view(values.shape)
    rolls = ((axis, values.roll(1, axis)) for axis in range(values.ndim))
    axis, other = next(((axis, other) for axis, other in rolls if not torch.equal(other, values)), (None, None))
    if axis is None or other is None:
        mixed = values if (values == 1).all() else (1 - _SHARE) * values
    elif _are_unit_vectors(values):  # as in rotations, which no mixture is
        return other
    else:
        is_rising = not values.is_complex() and bool((values.diff(dim=axis) >= 0).all())
        mixed = (1 - _SHARE) * values + _SHARE * (values.narrow(axis, 0, 1) if is_rising else other)
    mixed = mixed if values.is_complex() or _has_fractions(values) else mixed.round()  # they may be indices
    return torch.where(mixed.isfinite(), mixed, values)


def _lowered(values: Tensor, is_alone: bool) -> Tensor:
    """One less is still an index, a length or a label, and keeps their order. Padding stays where it is."""
    distinct = values.unique()
    if len(distinct) == 1:
        return values - (values > 1).long()
    lowest, rows = int(distinct[0]), values.reshape(-1, values.shape[-1])
    is_complete = len(distinct) == rows.shape[1] == int(distinct[-1]) - lowest + 1
    if is_complete and (rows.sort().values == distinct).all():  # positions, or a permutation
        return values.roll(1, -1) if is_alone else values
    is_offsets = values.ndim == 1 and not lowest and bool((values.diff() >= 0).all()) and not is_alone
    pads = [ends[0] for row in rows for ends in (row[:2], row[-2:]) if len(ends) == 2 and ends[0] == ends[1]]
    kept = torch.stack([distinct[0], *([distinct[-1]] if is_offsets else []), *(pads if values.ndim > 1 else [])])
    return torch.where(torch.isin(values, kept) | torch.isin(values - 1, kept), values, values - 1)


def _kinds(values: Tensor) -> int:
    return len(widened(values).unique())


def _has_fractions(values: Tensor) -> bool:
    return values.is_floating_point() and bool(values.nan_to_num(0, 0, 0).frac().any())


def _are_unit_vectors(values: Tensor) -> bool:
    lengths = values.abs().float().square().sum(-1)
    return values.ndim > 1 and bool(((lengths - 1).abs() < _SAME_LENGTH).all())
