"""The part of an error that has a direction. Rounding mostly has none, so a gain shows far below one rounding."""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from gm.judge.errors import FEW
from gm.tensors.kinds import widened
from gm.tensors.masks import is_masked

_DEVIATIONS = 6  # of chance: once in 500 million calls
TYPICAL = 0.4  # of the most that one rounding moves a value: its RMS
_MOSTLY = 0.9  # of a norm
_LINES: tuple[tuple[int, Literal["row", "column"]], ...] = ((1, "row"), (0, "column"))  # with the axis along each


class Gain(NamedTuple):
    """As shares of the exact values."""

    size: float
    chance: float  # the most that errors without a direction would give
    rest: float  # the RMS of the error beside it


class Line(NamedTuple):
    """A row or a column of a tensor whose last axis counts the columns."""

    kind: Literal["row", "column"]
    number: int

    def norms_in(self, tensor: Tensor) -> Tensor:
        """Of all the lines of its kind."""
        return tensor.nan_to_num(0, 0, 0).reshape(-1, tensor.shape[-1]).norm(dim=int(self.kind == "row"))

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, tensor.shape[-1]).select(int(self.kind == "column"), self.number)


def worst_line(real: Tensor, exact: Tensor) -> tuple[float, Line | None]:
    """The largest gain of one row or column, among those whose error is little else."""
    if exact.ndim < 2 or exact.is_complex():
        return 0.0, None
    real, exact = (widened(each).reshape(-1, exact.shape[-1]) for each in (real, exact))
    left_out = is_masked(exact) | ~(exact.isfinite() & real.isfinite())
    error, exact = (real - exact).masked_fill_(left_out, 0), exact.masked_fill(left_out, 0)
    found: list[tuple[float, Line | None]] = [(0.0, None)]
    for axis, kind in (each for each in _LINES if exact.shape[each[0]] >= FEW):
        size, whole = (torch.linalg.vector_norm(each, dim=axis) for each in (exact, error))
        along = (error * exact).sum(axis).abs() / size
        is_spread = exact.abs().amax(axis) < _MOSTLY * size  # or one element's error would be the line's gain
        is_gain = is_spread & (along > _MOSTLY * whole) & (along > 2 * whole.median())
        gain, at = (along / size).masked_fill_(~is_gain, 0).max(0)
        found.append((float(gain), Line(kind, int(at))))
    return max(found, key=lambda each: each[0])


def gain_in(real: Tensor, exact: Tensor, unit: float, counted: Tensor | None = None) -> Gain:
    """A row or a column may share one rounding, as of its scale, and then counts as one sample."""
    real, exact = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in map(widened, (real, exact)))
    left_out = is_masked(exact) | ~(exact.isfinite() & real.isfinite() & (True if counted is None else counted))
    error, exact = (real - exact).masked_fill_(left_out, 0), exact.masked_fill(left_out, 0)
    scale = torch.linalg.vector_norm(exact).clamp(min=torch.finfo(torch.float64).tiny)
    error, exact = error.div_(scale), exact.div_(scale)
    gain, whole = (error * exact).sum(), torch.linalg.vector_norm(error)
    shares = (error.sub_(gain * exact) * exact).reshape(-1, exact.shape[-1] if exact.ndim else 1)
    rest = torch.linalg.vector_norm(error)
    lone = torch.linalg.vector_norm(exact.square()) * (whole if exact.numel() < FEW else rest).clamp(min=TYPICAL * unit)
    deviation = torch.stack([lone, *map(torch.linalg.vector_norm, (shares, shares.sum(0), shares.sum(1)))]).max()
    return Gain(*torch.stack([gain.abs(), _DEVIATIONS * deviation, rest]).tolist())


def gain_of(own: Tensor, exact: Tensor) -> float:
    """The size alone, with its sign."""
    wide = widened(exact).flatten()
    counted = wide.isfinite() & ~is_masked(wide)
    wide, error = wide[counted], (widened(own).flatten() - wide)[counted]
    return float((error @ wide.conj()).real / wide.abs().square().sum())
