"""A few kB that stand for a long row of numbers, whichever tensors it is cut into.

Number `i` is added to sum `i % WIDTH`, with a sign that changes at each wrap, so that a common offset cancels. Every
number takes part, and the fold of two rows follows from their own folds. A short row is its own fold.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gm.tensors.fingerprint import bounded, plain_values
from gm.tensors.kinds import beside_float64
from gm.tensors.masks import MASK, is_masked

WIDTH = 1_021  # prime, so that the numbers of one class or channel fall into different sums
_LONGEST = 1 << 20  # numbers, after which a new fold starts. A single one is then 3% of its sum
_PIECE = 2 * WIDTH * 512  # numbers at a time: 8 MB in float64
_TURN = 2.399963  # radians, the golden angle: no two classes near each other get like weights


class Fold(NamedTuple):
    length: int
    sums: Tensor  # on the CPU
    # The sum of the squares, and two sums with a weight for each class. No order of rows or axes changes them.
    moments: Tensor

    @classmethod
    def of(cls, tensor: Tensor, axis: int = -1) -> Fold:
        """The classes are along `axis`."""
        values = torch.atleast_1d(beside_float64(plain_values(tensor)))
        flat = _unmasked(values.reshape(-1))
        sums, squares = flat.new_zeros(2, WIDTH, dtype=torch.float64), flat.new_zeros(1, dtype=torch.float64)
        for piece in map(Tensor.double, flat.split(_PIECE)):
            sums += pad(piece, (0, -len(piece) % (2 * WIDTH))).view(-1, 2, WIDTH).sum(0)
            squares += piece @ piece
        by_class = flat.view(values.shape).movedim(axis, 0)[..., None]
        totals = by_class.sum(tuple(range(1, by_class.ndim)), dtype=torch.float64)
        moments = torch.stack([squares[0], *(totals @ each for each in _class_weights(len(totals), totals.device))])
        return cls(len(flat), (sums[0] - sums[1])[: len(flat)].cpu(), moments.cpu())


def joined(folds: Iterable[Fold]) -> list[Fold]:
    """Those of the rows laid end to end."""
    groups, length = list[list[Fold]](), _LONGEST
    for fold in folds:
        if length >= _LONGEST:
            groups.append([])
            length = 0
        groups[-1].append(fold)
        length += fold.length
    return list(map(_as_one, groups))


@functools.lru_cache(maxsize=4)  # a decoding asks for the same in each step
def _class_weights(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    angles = torch.arange(1, count + 1, dtype=torch.float64, device=device) * _TURN
    return angles.cos(), angles.sin()


def _as_one(folds: Sequence[Fold]) -> Fold:
    sums, length = torch.zeros(3, WIDTH, dtype=torch.float64, device="cpu"), 0
    for fold in folds:
        sums.view(-1).narrow(0, length % (2 * WIDTH), len(fold.sums)).add_(fold.sums)
        length += fold.length
    return Fold(length, (sums[0] - sums[1] + sums[2])[:length], torch.stack([each.moments for each in folds]).sum(0))


def _unmasked(flat: Tensor) -> Tensor:
    """Masks of either sign would drown all else in a sum, so they count as zero. So does NaN."""
    flat = flat.nan_to_num(0.0, 0.0, 0.0)
    if not len(flat) or float(flat.abs().max()) < -MASK:
        return flat
    return bounded(flat.masked_fill(is_masked(-flat.abs()), 0).double())
