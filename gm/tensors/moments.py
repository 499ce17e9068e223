"""A few averages that stand for a tensor's values in any order, in any shape and however often they are repeated."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gm.tensors.blocks import parts_of
from gm.tensors.kinds import comparable, widened
from gm.tensors.masks import MASK

_SAMPLED = 251  # elements, for an error within a fifth. Prime, so that they keep to no few channels
# Radians for each RMS. A small change moves each wave's mean by another amount, and so cannot leave all as they are.
_WAVES = (2, 5, 11, 23)
_DISTINCT = 9  # values: with fewer, as in a mask, two tensors can be equal by chance


class Moments(NamedTuple):
    averages: NDArray[np.float64]  # the RMS, and the means of the sizes, the values and the signed squares over the RMS
    sample: NDArray[np.float64]

    @property
    def is_telling(self) -> bool:
        """Whether another computation would give these values only by computing the same."""
        is_round = not (self.sample * 1024 % 1).any() and len(self.sample) < _DISTINCT
        return len(np.unique(self.sample)) >= min(_DISTINCT, len(self.sample)) and not is_round


def moments_of(tensor: Tensor, *, finely: bool = False) -> Moments:
    """Masks count as 0. NaN and infinity make the averages NaN. `finely` adds the means of some waves of the values."""
    data = comparable(tensor.detach())
    data = torch.view_as_real(data.resolve_conj()) if data.is_complex() else data

    def means(sums_of: Callable[[Tensor], list[Tensor]]) -> list[float]:
        parts = (widened(part).reshape(-1) for part in parts_of(data))
        sums = [torch.stack(sums_of(part.masked_fill(part < MASK, 0))) for part in parts]
        return (torch.stack(sums).sum(0) / data.numel()).tolist()

    squares, sizes, values, signed = means(lambda x: [x @ x, x.abs().sum(), x.sum(), x @ x.abs()])
    rms, flat = squares**0.5, data.reshape(-1)
    averages = [rms, sizes, values, rms and signed / rms]
    if finely:
        lengths = [(rms or 1) / each for each in _WAVES]
        averages += means(
            lambda x: [(x / each + turn).sin_().sum() * each * 2 for each in lengths for turn in (0, 1.5)]
        )
    places = torch.arange(min(_SAMPLED, len(flat)), device=flat.device) * len(flat) // min(_SAMPLED, len(flat))
    return Moments(np.array(averages), widened(flat[places]).nan_to_num(0, 0, 0).clamp(min=MASK).cpu().numpy())


def gaps(own: NDArray[np.float64], others: NDArray[np.float64]) -> NDArray[np.float64]:
    """How far each row of averages is from these, as a share of their RMS."""
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        apart = np.abs(others - own).max(-1)
        return np.nan_to_num(np.where(apart == 0, 0, apart / own[0]), nan=np.inf, posinf=np.inf)
