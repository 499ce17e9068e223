"""How far one result is from another."""

from __future__ import annotations

import torch
from torch import Tensor

from gm.compare.comparators.base import tensors_of
from gm.compare.kernel import clipped, is_equal
from gm.compare.outputs import Output
from gm.judge.errors import error_at_most, error_of, fetched, is_judged
from gm.schema import RelativeError
from gm.tensors.kinds import is_inexact, underflow_of, widened
from gm.tensors.masks import MASK, is_masked

NO_ERROR = RelativeError(0.0, 0.0)
_BY_POSITION = ("elementwise", "masked")
_IN_A_SLICE = 4  # elements at least


def gap_between(actual: Output, expected: Output) -> RelativeError | None:
    """None if that is no number, as for other integers or a new NaN."""
    if is_identical(actual, expected):
        return NO_ERROR
    own, other = tensor_of(actual, expected), tensors_of(expected.fields).get("")
    if own is None or other is None or not is_inexact(other) or count_not_finite_alike(own, other):
        return None
    if other.is_complex() or bool(other.isfinite().all() & (other.min() > MASK)):
        error = error_at_most(own, other)
        return RelativeError(clipped(error.rms), clipped(error.worst))
    return fetched([error_of(own, other, counted=finite_in(own))])[0]


def tensor_of(output: Output, like: Output) -> Tensor | None:
    """Its one floating-point tensor, if that can be set against the other's element by element."""
    if output.comparator.kind not in _BY_POSITION:
        return None
    own, other = (each.get("") for each in (output.comparator.lined_up(output.fields, like.fields), like.fields))
    if not isinstance(own, Tensor) or not isinstance(other, Tensor) or not is_judged(own):
        return None
    return own if (own.shape, own.is_complex()) == (other.shape, other.is_complex()) else None


def is_identical(first: Output, second: Output) -> bool:
    def is_same(own: object, other: object) -> bool:
        if not isinstance(own, Tensor) or not isinstance(other, Tensor):
            return isinstance(own, str) and isinstance(other, str) and own == other
        return (own.dtype, own.shape) == (other.dtype, other.shape) and is_equal(own, other)

    return first.fields.keys() == second.fields.keys() and all(
        is_same(leaf, second.fields[name]) for name, leaf in first.fields.items()
    )


def slice_norms(own: Tensor, wide: Tensor) -> Tensor:
    """Of their difference in each slice of each axis that has enough elements, without masks and underflow."""
    wide = widened(wide)
    error = ((widened(own) - wide).abs() - underflow_of(own.dtype)).clamp_(min=0).nan_to_num_(0, 0)
    squares = error.masked_fill_(is_masked(wide) | is_masked(own), 0).square_()
    axes = (axis for axis, extent in enumerate(own.shape) if own.numel() >= _IN_A_SLICE * extent)
    return torch.cat(
        [squares.new_zeros(0), *(squares.movedim(axis, 0).reshape(own.shape[axis], -1).sum(1) for axis in axes)]
    ).sqrt()


def finite_in(tensor: Tensor) -> Tensor | None:
    return None if tensor.is_complex() or bool(tensor.sum().isfinite()) else tensor.isfinite()


def count_not_finite_alike(own: Tensor, wide: Tensor) -> int:
    """Errors leave out masks and what is not finite, so those have to be the same here."""
    if own.is_complex():
        return int((own.isfinite() != wide.isfinite()).sum())
    if bool(own.sum().isfinite() & wide.sum().isfinite() & (wide.min() > MASK)):
        return 0
    first, second = widened(own), widened(wide)
    largest_held = torch.finfo(own.dtype).max
    room = second.abs().nan_to_num(0, 0) * (4 * torch.finfo(own.dtype).eps + 1e-3)  # an infinity has none around it
    is_near = (first == second) | ((first - second).abs() <= room)
    is_beyond = (first.abs() >= largest_held) & (second.abs() >= largest_held) & (first.sign() == second.sign())
    is_plain = first.isfinite() & second.isfinite() & ~is_masked(second) & ~is_beyond
    return int((~(is_plain | is_near | is_beyond | (first.isnan() & second.isnan()))).sum())
