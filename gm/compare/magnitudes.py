"""How large a tensor's finite elements are, found a block at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gm.compare.slices import largest_below
from gm.tensors.blocks import BLOCK, parts_of
from gm.tensors.kinds import widened
from gm.tensors.masks import MASK

MASK_SIZE = 1e3  # the smallest masks in use are -1e4; real logits stay below 1e3
_GAP = 6  # empty octaves that set apart the values of a mask, such as -1e4, from the rest
_LOWEST = -1075  # octave `n` starts at 2**(n + _LOWEST), so 1 holds float64's least value, and 0 is left for zero
OCTAVES = 1024 - _LOWEST
_DIGIT = 13  # bits that one pass of the search for a median settles: four settle a float64's mantissa


class Magnitudes:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    @functools.cached_property
    def largest(self) -> float:
        return largest_below(self._tensor, math.inf)

    def rms(self) -> float:
        """Without the values of a mask."""
        ceiling = mask_threshold(self._tensor)
        largest, total, count = largest_below(self._tensor, ceiling), 0.0, 0
        for size in self._between(0, ceiling) if largest else ():
            total, count = total + float((size / largest).square_().sum()), count + len(size)
        return largest * math.sqrt(total / count) if largest else 0.0

    def small_scale(self) -> float:
        """The median of the lowest group of magnitudes, which huge elements cannot move however many they are."""
        counts = np.zeros(OCTAVES, np.int64)
        for size in self._between(0, math.inf):
            counts += np.bincount(octaves_of(size), minlength=OCTAVES)
        octaves = np.flatnonzero(counts[1:]) + 1
        if not len(octaves):
            return 0.0
        group = np.split(octaves, np.flatnonzero(np.diff(octaves) > _GAP) + 1)[0]
        at, rank = _place(counts[group], (int(counts[group].sum()) - 1) // 2)
        low = float(octave_floors(group)[at])
        return self._ranked(rank, low, low, int(counts[group[at]]))

    def _ranked(self, rank: int, low: float, width: float, count: int) -> float:
        """The value of this rank among the `count` that are at least `low`, and less than `width` above it."""
        if math.nextafter(low, math.inf) >= low + width:
            return low
        inside = (size.numpy() for size in self._between(low, low + width))
        if count <= BLOCK:
            return float(np.partition(np.concatenate(list(inside)), rank)[rank])
        counts = np.zeros(2**_DIGIT, np.int64)
        for size in inside:
            counts += np.bincount(((size - low) / width * len(counts)).astype(np.int64), minlength=len(counts))
        at, rank = _place(counts, rank)
        return self._ranked(rank, low + width * (at / len(counts)), width / len(counts), int(counts[at]))

    def _between(self, low: float, high: float) -> Iterator[Tensor]:
        for part in parts_of(self._tensor):
            size = widened(part).abs().reshape(-1)
            yield size if not low and size.max() < high else size[(size >= low) & (size < high)]


def mask_threshold(tensor: Tensor) -> float:
    """The size from which values are those of a mask: huge, all alike and far from the rest. Else infinity."""
    threshold, top = math.inf, largest_below(tensor, math.inf)
    while top >= MASK_SIZE and 0 < (rest := largest_below(tensor, top / 2)) < top / 2**_GAP:
        threshold, top = top / 2, rest
    return top / 2 if top >= -MASK and _is_zero_or(-top, tensor) else threshold


def _is_zero_or(value: float, tensor: Tensor) -> bool:
    """Whether it holds these two values and no other, as a mask does before it is added to scores."""
    counts = [(int((part == 0).sum()), int((part == value).sum())) for part in map(widened, parts_of(tensor))]
    zeros, others = map(sum, zip(*counts, strict=True))
    return zeros > 0 and zeros + others == tensor.numel()


def octaves_of(size: Tensor) -> NDArray[np.int32]:
    """Of finite float64 sizes, flattened."""
    mantissas, exponents = np.frexp(size.reshape(-1).numpy())
    return (exponents - 1 - _LOWEST) * (mantissas > 0)


def octave_floors(octaves: NDArray[np.int64]) -> NDArray[np.float64]:
    return np.ldexp(1.0, (octaves + _LOWEST).astype(np.int32))


def _place(counts: NDArray[np.int64], rank: int) -> tuple[int, int]:
    """The bin that holds the value of this rank, and its rank in there."""
    at = int(np.searchsorted(counts.cumsum(), rank, side="right"))
    return at, rank - int(counts[:at].sum())
