"""Slices of a tensor: the elements that share an index along one axis, such as a row, a column or a channel.

Where an axis of `extent` indices is divided into `count` slices, index `i` is in slice `i * count // extent`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gm.schema import Bound
from gm.tensors.blocks import Block, blocks, parts_of
from gm.tensors.kinds import comparable, widened

Line = NDArray[np.float64]  # one number for each slice of an axis

_STEPS = 2  # to an octave: a stored limit is at most 41% above the need, and one byte spans 38 decades
_LOWEST_STEP = 255


def slice_counts(shape: Sequence[int], elements: int) -> list[int]:
    """By axis, the most slices that have this many elements each. A smaller tensor is one slice."""
    return [max(1, extent // math.ceil(elements * extent / math.prod(shape))) for extent in shape]


def slice_range(number: int, count: int, extent: int) -> slice:
    return slice(-(-number * extent // count), -(-(number + 1) * extent // count))


def slice_maxima(shape: Sequence[int], counts: Sequence[int], values_in: Callable[[Block], Tensor]) -> list[Line]:
    """By axis, the largest value in each slice, or 0 if that is larger. Values are asked for a block at a time."""
    maxima = [np.zeros(count) for count in counts]
    for block in blocks(shape):
        raise_maxima(maxima, shape, block, values_in(block))
    return maxima


def raise_maxima(maxima: Sequence[Line], shape: Sequence[int], block: Block, values: Tensor) -> None:
    """Take one block's values into the maxima of each axis."""
    for part, extent, top in zip(block, shape, maxima, strict=True):
        rows = values.reshape(part.stop - part.start, -1)
        line = rows.amax(1) if rows.shape[1] > 1 else rows[:, 0]
        values = rows.amax(0) if len(rows) > 1 else rows
        first, last = (index * len(top) // extent for index in (part.start, part.stop - 1))
        starts = np.maximum(-(-np.arange(first, last + 1) * extent // len(top)) - part.start, 0)
        top[first : last + 1] = np.maximum(top[first : last + 1], np.maximum.reduceat(line.numpy(), starts))


def sizes_below(values: Tensor, ceiling: float | None) -> Tensor:
    """Absolute values. With a ceiling, those that reach it are 0, and so is NaN."""
    size = (
        values.float() if values.element_size() < 4 else widened(values) if values.is_complex() else comparable(values)
    ).abs()
    if ceiling is None:
        return size
    return size.nan_to_num_(0.0, 0.0) if ceiling == math.inf else size.nan_to_num_(0.0, 0.0).mul_(size < ceiling)


def largest_below(tensor: Tensor, ceiling: float) -> float:
    parts = (sizes_below(part, ceiling) for part in parts_of(tensor))
    return max((float(part.max()) for part in parts), default=0.0)


def packed(needs: Line, atol: float) -> bytes:
    """Each need as its number of steps below `atol`, rounded toward `atol`."""
    steps = np.floor(_STEPS * (math.log2(atol) - np.log2(needs)))
    return steps.clip(0, _LOWEST_STEP).astype(np.uint8).tobytes()


def is_local(bound: Bound, shape: Sequence[int]) -> bool:
    """Whether the bound has limits by slice that fit a tensor of this shape."""
    return 0 < len(bound.slices) == len(shape) and all(
        0 < len(steps) <= extent for steps, extent in zip(bound.slices, shape, strict=True)
    )


def local_atol(bound: Bound, shape: Sequence[int], block: Block) -> Tensor:
    """The absolute limit of each element of a block: the least of those of its slices."""
    atol = torch.tensor(math.inf, dtype=torch.float64, device="cpu")
    for steps, extent, part in zip(bound.slices, shape, block, strict=True):
        levels = bound.atol * np.exp2(np.frombuffer(steps, np.uint8).astype(np.float64) / -_STEPS)
        line = levels[np.arange(part.start, part.stop) * len(steps) // extent]
        atol = torch.minimum(atol[..., None], torch.from_numpy(line))
    return atol
