"""Errors and limits element by element, and whether two tensors are close."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gm.compare.fast_path import SCREENED, doubtful_pieces, pieces
from gm.compare.slices import is_local, local_atol
from gm.result import UNBOUNDED
from gm.schema import Bound, Tolerance
from gm.tensors.blocks import Block, blocks
from gm.tensors.kinds import comparable, widened

_EXACT_PIECE = 1 << 19  # elements: the exact rule takes several temporaries of this size, some in float64


@dataclass(frozen=True)
class Worst:
    """The element that is furthest over its limit, or nearest to it."""

    count: int  # of elements over their limit
    index: tuple[int, ...]
    error: float
    limit: float
    ratio: float


def all_close(actual: Tensor, expected: Tensor, rtol: float, atol: float, *, equal_nan: bool = False) -> bool:
    """The verdict of `torch.isclose(...).all()` on tensors of one shape, dtype and device."""
    if actual.numel() == 0:
        return True
    doubtful = doubtful_pieces(actual.detach(), expected.detach(), rtol, atol)
    return all(_is_close(a, e, rtol, atol, equal_nan) for a, e in pieces(doubtful, _exact_piece(actual)))


def within(actual: Tensor, expected: Tensor, bound: Bound | None) -> bool:
    """A NaN in a golden was allowed at recording, so it equals a NaN. Without a bound the tensors must be equal."""
    parts = blocks(expected.shape, _exact_piece(actual))
    if bound is None or bound.slices or actual.dtype != expected.dtype or actual.dtype not in SCREENED:
        found = (ratios(errors(actual[block], expected[block]), limits(expected, bound, block)) for block in parts)
        return not any(bool((each > 1).any()) for each in found)
    checks = ((block, line) for block in parts for line in lines_of(bound))
    return all(all_close(actual[at], expected[at], line.rtol, line.atol, equal_nan=True) for at, line in checks)


def is_equal(actual: Tensor, expected: Tensor) -> bool:
    """`torch.equal` for tensors of one shape and of any one dtype."""
    return all(torch.equal(comparable(actual[at]), comparable(expected[at])) for at in blocks(expected.shape))


def find_worst(actual: Tensor, expected: Tensor, bound: Bound | None, *, equal_nan: bool = True) -> Worst:
    count, offset, best = 0, 0, (-1.0, 0.0, 0.0, 0)
    actual, expected = actual.detach(), expected.detach()
    for block in blocks(expected.shape, _exact_piece(actual)):
        error = errors(actual[block], expected[block], equal_nan=equal_nan).reshape(-1)
        limit = limits(expected, bound, block).reshape(-1)
        ratio = ratios(error, limit)
        count += int((ratio > 1).sum())
        at = int(torch.where(ratio == ratio.max(), error, -1.0).argmax())
        found = (float(ratio[at]), float(error[at]), float(limit[at]), offset + at)
        best = found if found[:2] > best[:2] else best
        offset += len(error)
    ratio_at, error_at, limit_at, flat = best
    index = tuple(map(int, np.unravel_index(flat, actual.shape))) if actual.numel() else (0,) * actual.ndim
    return Worst(count, index, min(error_at, UNBOUNDED), limit_at, clipped(ratio_at))


def errors(actual: Tensor, expected: Tensor, *, equal_nan: bool = True) -> Tensor:
    """Distances in float64: 0 between equal infinities, and infinite where only one side is finite."""
    a, e = widened(actual), widened(expected)
    if not (actual.is_floating_point() or actual.is_complex() or expected.is_floating_point()):
        # float64 cannot tell apart neighbouring integers above 2**53
        return torch.where(comparable(actual) == comparable(expected), 0.0, (a - e).abs().clamp(min=1))
    error = (a.detach() - e.detach()).abs()
    if math.isfinite(error.sum()):
        return error
    same = (a == e) | (a.isnan() & e.isnan()) if equal_nan else a == e
    return torch.where(same, 0.0, error.nan_to_num(math.inf, math.inf))


def limits(expected: Tensor, bound: Bound | None, block: Block | None = None) -> Tensor:
    """The limit of each element, or of those in one block. Limits by slice need `expected` to be the whole tensor."""
    block = block or tuple(slice(0, extent) for extent in expected.shape)
    size = widened(expected[block]).abs().nan_to_num(0.0, 0.0)
    if bound is None:
        return torch.zeros_like(size)
    atol = local_atol(bound, expected.shape, block).to(size.device) if is_local(bound, expected.shape) else bound.atol
    limit = bound.rtol * size + atol
    return limit if bound.small is None else torch.minimum(limit, bound.small.atol + bound.small.rtol * size)


def ratios(error: Tensor, limit: Tensor) -> Tensor:
    return torch.where(error == 0, 0.0, error / limit).nan_to_num(math.inf, math.inf)


def clipped(ratio: float) -> float:
    return UNBOUNDED if math.isnan(ratio) else min(max(ratio, 0.0), UNBOUNDED)


def lines_of(bound: Bound) -> list[Bound | Tolerance]:
    return [bound] if bound.small is None else [bound, bound.small]


def _exact_piece(tensor: Tensor) -> int:
    return _EXACT_PIECE if tensor.device.type == "cpu" else 2 * _EXACT_PIECE  # a GPU waits for each launch


def _is_close(actual: Tensor, expected: Tensor, rtol: float, atol: float, equal_nan: bool) -> bool:
    a, e = comparable(actual), comparable(expected)
    return torch.equal(a, e) or bool(torch.isclose(a, e, rtol, atol, equal_nan).all())
