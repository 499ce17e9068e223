"""One tensor from what the ranks hold of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gm.judge.errors import error_of

# partial: the ranks' values add up to the tensor. reordered: their shards hold its values in another order.
Layout = Literal["whole", "partial", "reordered"]


@dataclass(frozen=True)
class Assembly:
    value: Tensor
    error: float  # the most of |error| / (|eager| + RMS)
    layout: Layout = "whole"
    ranks: tuple[int, ...] = ()  # those that are off, if the ranks differ among themselves
    is_replicated: bool = False  # every rank holds the same values


def split_axis(shape: torch.Size, shards: Sequence[Tensor]) -> int | None:
    """The axis along which the shards, joined, have this shape."""
    for axis in range(len(shape)):
        rest = (*shape[:axis], *shape[axis + 1 :])
        fits = all(t.ndim == len(shape) and (*t.shape[:axis], *t.shape[axis + 1 :]) == rest for t in shards)
        if fits and len(shards) > 1 and sum(shard.shape[axis] for shard in shards) == shape[axis]:
            return axis
    return None


def assembled(eager: Tensor, held: Sequence[Tensor], limit: float) -> Assembly | None:
    """None if gm cannot tell how the ranks' tensors make up the eager one."""
    if all(tensor.shape == eager.shape for tensor in held):
        errors, is_same = [_error(tensor, eager) for tensor in held], all(torch.equal(t, held[0]) for t in held)
        if (
            max(errors) > limit
            and not is_same
            and (error := _error(total := torch.stack([*held]).sum(0), eager)) <= limit
        ):
            return Assembly(total, error, "partial")
        off = () if is_same else tuple(rank for rank, error in enumerate(errors) if error > limit)
        return Assembly(held[errors.index(max(errors))], max(errors), ranks=off, is_replicated=is_same)
    axis = split_axis(eager.shape, held)
    if axis is None:
        return None
    joined, own = torch.cat([*held], axis), eager.split([tensor.shape[axis] for tensor in held], axis)
    errors = [_error(tensor, part) for tensor, part in zip(held, own, strict=True)]
    if max(errors) > limit and (error := _error(joined.sort(axis).values, eager.sort(axis).values)) <= limit:
        return Assembly(eager, error, "reordered")
    off = tuple(rank for rank, error in enumerate(errors) if error > limit)
    return Assembly(joined, max(errors), ranks=off if len(off) < len(held) else ())


def _error(tensor: Tensor, eager: Tensor) -> float:
    return float(error_of(tensor, eager)[1]) if eager.numel() else 0.0
