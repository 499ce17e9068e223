"""The overall gain of a float8 tensor.

One step of float8 is 6 to 25% of a value, so a limit that lets one element round the other way also lets all of them
be 10% larger. Rounding moves elements up as often as down, and a wrong scale moves them all the same way.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gm.compare.magnitudes import mask_threshold
from gm.tensors.blocks import blocks

_SHARED = 0.03  # what all elements may move together, as by a scale computed in bf16: four of its steps
_DEVIATIONS = 4  # standard errors: chance goes beyond them once in 16,000 comparisons
_FLIPS = 3  # elements that may round the same way in a tensor too small for a standard error to mean much
_CODES = 256
_BLOCK = 1 << 20  # elements: their pairs of codes take 4 MB


@dataclass(frozen=True)
class Gain:
    """How much larger a tensor is than the expected one, and how much it may be, both as shares of its size."""

    excess: float
    limit: float


def is_float8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1


def gain_of(actual: Tensor, expected: Tensor) -> Gain:
    """The mean relative change. Elements below the median size count for less, and those above it all the same."""
    now, before, counts = _pairs(actual, expected)
    if not len(counts):
        return Gain(0.0, _SHARED)
    size = (now + before).abs() / 2
    scale = size.clamp(min=_median(before.abs(), counts))
    change, weight = (now - before) * (now + before).sign() / scale, size / scale
    total = float((counts * weight).sum()) or 1.0
    mean = float((counts * change).sum()) / total
    error = float((counts * (change - mean * weight).square()).sum().sqrt()) / total
    return Gain(mean, _limit(error, total, expected.dtype))


def least_gain(expected: Tensor) -> float:
    """About the smallest gain that fails. A gain `g` moves the share `g / step` of the elements by one step."""
    _, before, counts = _pairs(expected, expected)
    if not len(counts):
        return 0.0
    total = float((counts * (before.abs() / _median(before.abs(), counts)).clamp(max=1)).sum())
    spread = _DEVIATIONS**2 * torch.finfo(expected.dtype).eps / total
    by_chance = (spread + math.hypot(spread, 2 * _SHARED)) / 2  # solves g**2 = _SHARED**2 + spread * g
    return max(by_chance, _limit(0.0, total, expected.dtype))


def _limit(error: float, elements: float, dtype: torch.dtype) -> float:
    return math.hypot(_SHARED, max(_DEVIATIONS * error, _FLIPS * torch.finfo(dtype).eps / elements))


def _pairs(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each pair of values that occurs, and how often. Zeros, masks and saturated values cannot show a gain."""
    counts = torch.zeros(_CODES**2, dtype=torch.long, device="cpu")
    for block in blocks(expected.shape, _BLOCK):
        a, e = (t[block].to(expected.dtype).reshape(-1).view(torch.uint8).int() for t in (actual, expected))
        counts += torch.bincount(a * _CODES + e, minlength=len(counts))
    values, found = (
        torch.arange(_CODES, dtype=torch.uint8, device="cpu").view(expected.dtype).double(),
        counts.nonzero()[:, 0],
    )
    now, before = values[found // _CODES], values[found % _CODES]
    size = before.abs()
    ceiling = min(mask_threshold(size), torch.finfo(expected.dtype).max)
    kept = now.isfinite() & (size > 0) & (size < ceiling)
    return now[kept], before[kept], counts[found][kept].double()


def _median(values: Tensor, counts: Tensor) -> float:
    ordered, order = values.sort()
    return float(ordered[counts[order].cumsum(0) >= counts.sum() / 2][0])
