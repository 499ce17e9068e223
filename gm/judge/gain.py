"""The part of an error that has a direction. Rounding mostly has none, so a gain shows far below one rounding."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from gm.judge.errors import FEW
from gm.tensors.kinds import widened
from gm.tensors.moments import MASK

_DEVIATIONS = 6  # of chance: once in 500 million calls
_TYPICAL = 0.4  # of the most that one rounding moves a value: its RMS


class Gain(NamedTuple):
    """As shares of the exact values."""

    size: float
    chance: float  # the most that errors without a direction would give
    rest: float  # the RMS of the error beside it


def gain_in(real: Tensor, exact: Tensor, unit: float, counted: Tensor | None = None) -> Gain:
    """A row or a column may share one rounding, as of its scale, and then counts as one sample."""
    real, exact = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in map(widened, (real, exact)))
    left_out = ~((exact > MASK) & exact.isfinite() & real.isfinite() & (True if counted is None else counted))
    error, exact = (real - exact).masked_fill_(left_out, 0), exact.masked_fill(left_out, 0)
    scale = torch.linalg.vector_norm(exact).clamp(min=torch.finfo(torch.float64).tiny)
    error, exact = error.div_(scale), exact.div_(scale)
    gain, whole = (error * exact).sum(), torch.linalg.vector_norm(error)
    shares = (error.sub_(gain * exact) * exact).reshape(-1, exact.shape[-1] if exact.ndim else 1)
    rest = torch.linalg.vector_norm(error)
    lone = torch.linalg.vector_norm(exact.square()) * (whole if exact.numel() < FEW else rest).clamp(
        min=_TYPICAL * unit
    )
    deviation = torch.stack([lone, *map(torch.linalg.vector_norm, (shares, shares.sum(0), shares.sum(1)))]).max()
    return Gain(*torch.stack([gain.abs(), _DEVIATIONS * deviation, rest]).tolist())


def gain_of(own: Tensor, exact: Tensor) -> float:
    """The size alone, with its sign."""
    wide = widened(exact).flatten()
    counted = wide.isfinite() & (wide.real > MASK)
    wide, error = wide[counted], (widened(own).flatten() - wide)[counted]
    return float((error @ wide.conj()).real / wide.abs().square().sum())
