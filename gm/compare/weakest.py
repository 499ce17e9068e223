"""The slice of a tensor in which a relative change is hardest to see."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gm.compare.gain import OverallLimit
from gm.compare.kernel import clipped, limits, lines_of
from gm.compare.magnitudes import MASK_SIZE, mask_threshold
from gm.compare.slices import Line, is_local, sizes_below, slice_counts, slice_maxima, slice_range
from gm.schema import Bound
from gm.tensors.blocks import Block

SLICE_ELEMENTS = 16  # one of so many normal values is above 0.7 of their deviation, in all but 1 slice of 40,000
_FAINT = 0.01  # of the median slice's largest value: far below what chance gives a slice of that many elements
_FEW_SLICES = 64  # of an axis: with more, one of them is too small a part to move the whole before an element fails


def has_large_slices(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and max(slice_counts(tensor.shape, SLICE_ELEMENTS), default=1) <= _FEW_SLICES


def least_change(expected: Tensor, bound: Bound, *, ignore_faint: bool, overall: OverallLimit | None = None) -> float:
    """The smallest relative change of a whole slice that fails one of its elements or the overall limit, at worst."""
    if expected.numel() == 0:
        return 0.0
    tensor = torch.atleast_1d(expected)
    sizes, ceiling = _largest_sizes(tensor)
    counted = [_counted(line, ignore_faint) for line in sizes]
    if not counted[0].any():
        return 0.0

    def sharpness(block: Block) -> Tensor:
        return (sizes_below(tensor[block], ceiling) / limits(tensor, bound, block)).nan_to_num(0.0)

    counts = [len(line) for line in sizes]
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        if is_local(bound, tensor.shape):
            changes = [1 / best for best in slice_maxima(tensor.shape, counts, sharpness)]
        else:
            changes = [np.min([line.atol / size + line.rtol for line in lines_of(bound)], 0) for size in sizes]
    if overall:
        changes = [np.minimum(*pair) for pair in zip(changes, overall.least_changes(counts), strict=True)]
    return clipped(max(float(line[kept].max()) for line, kept in zip(changes, counted, strict=True)))


def weakest_slices(tensor: Tensor, *, ignore_faint: bool) -> Iterator[Block]:
    """For each axis that has several slices, the one with the smallest values. Else the whole tensor."""
    sizes = _largest_sizes(torch.atleast_1d(tensor))[0] if tensor.numel() else []
    if not sizes or not sizes[0].any():
        return
    if all(len(line) == 1 for line in sizes):
        yield ()
    for axis, line in enumerate(sizes):
        if len(line) > 1:
            weakest = int(np.where(_counted(line, ignore_faint), line, math.inf).argmin())
            yield (*[slice(None)] * axis, slice_range(weakest, len(line), tensor.shape[axis]))


def _largest_sizes(tensor: Tensor) -> tuple[list[Line], float | None]:
    """The largest size in each slice, and from where values are left out, if the tensor may hold masks or NaN."""
    counts = slice_counts(tensor.shape, SLICE_ELEMENTS)
    with np.errstate(invalid="ignore"):
        sizes = slice_maxima(tensor.shape, counts, lambda block: sizes_below(tensor[block], None))
    if sizes[0].max() < MASK_SIZE:
        return sizes, None
    ceiling = mask_threshold(tensor)
    if sizes[0].max() < ceiling:
        return sizes, None
    return slice_maxima(tensor.shape, counts, lambda block: sizes_below(tensor[block], ceiling)), ceiling


def _counted(sizes: Line, ignore_faint: bool) -> NDArray[np.bool_]:
    nonzero = sizes > 0
    if not ignore_faint or sizes.min() >= _FAINT * sizes.max():
        return nonzero
    return sizes >= _FAINT * np.median(sizes[nonzero])
