"""A few kB that stand for a long row of numbers, whichever tensors it is cut into.

Number `i` is added to sum `i % WIDTH`, with a sign that changes at each wrap, so that a common offset cancels. Every
number takes part, and the fold of two rows follows from their own folds. A short row is its own fold.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gm.tensors.fingerprint import bounded, plain_values
from gm.tensors.kinds import beside_float64
from gm.tensors.masks import MASK, is_masked

WIDTH = 1_021  # prime, so that the numbers of one class or channel fall into different sums
_LONGEST = 1 << 20  # numbers, after which a new fold starts. A change of one is then at least 3% of its sum's noise
_PIECE = 2 * WIDTH * 512  # numbers at a time: 8 MB in float64


class Fold(NamedTuple):
    length: int
    sums: Tensor
    norm: float = 0.0  # of the row. A short one has it once it is fetched

    @classmethod
    def of(cls, tensor: Tensor) -> Fold:
        """On the tensor's device. A GPU is not waited for if the tensor is short."""
        flat = beside_float64(plain_values(tensor)).reshape(-1)
        if len(flat) <= WIDTH:
            return cls(len(flat), flat.clone())
        sums, norm = flat.new_zeros(2, WIDTH, dtype=torch.float64), 0.0
        for piece in map(Tensor.double, _unmasked(flat).split(_PIECE)):
            sums += pad(piece, (0, -len(piece) % (2 * WIDTH))).view(-1, 2, WIDTH).sum(0)
            norm = math.hypot(norm, piece.norm())
        return cls(len(flat), sums[0] - sums[1], norm)

    def fetched(self) -> Fold:
        if self.length > WIDTH:
            return self._replace(sums=self.sums.cpu())
        sums = _unmasked(self.sums.cpu()).double()
        return Fold(self.length, sums, float(sums.norm()))


def joined(folds: Iterable[Fold]) -> list[Fold]:
    """Those of the rows laid end to end. They have been fetched."""
    groups, length = list[list[Fold]](), _LONGEST
    for fold in folds:
        if length >= _LONGEST:
            groups.append([])
            length = 0
        groups[-1].append(fold)
        length += fold.length
    return list(map(_as_one, groups))


def _as_one(folds: list[Fold]) -> Fold:
    sums, length = torch.zeros(3, WIDTH, dtype=torch.float64, device="cpu"), 0
    for fold in folds:
        sums.view(-1).narrow(0, length % (2 * WIDTH), len(fold.sums)).add_(fold.sums)
        length += fold.length
    return Fold(length, (sums[0] - sums[1] + sums[2])[:length], math.hypot(*(fold.norm for fold in folds)))


def dilution(length: int) -> float:
    """How many times larger than in a plain comparison the change of a single number has to be, to be seen."""
    return math.sqrt(max(1.0, length / WIDTH))


def _unmasked(flat: Tensor) -> Tensor:
    """Masks would drown all else in a sum, so they count as zero."""
    if not len(flat):
        return flat
    lowest, highest = torch.stack(torch.aminmax(flat)).tolist()
    return flat if lowest > MASK and highest < -MASK else bounded(flat.masked_fill(is_masked(flat), 0).double())
