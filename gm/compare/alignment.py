"""Which tensor of one result is which of another: by name, and then by value. Renaming does not matter."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from gm.tensors.fingerprint import fingerprint
from gm.tensors.kinds import comparable

NEAR = 0.5  # of their size: unrelated tensors are 1.4 apart, and rounding to 16 bits keeps them within 0.1
_SALTS = 4  # fingerprints of four projections each: unrelated tensors then come that near once in a million
_SAMPLED = 16  # elements: up to so many, a tensor stands for itself

_Name = TypeVar("_Name", bound=Hashable)


def paired(
    now: Mapping[_Name, Tensor],
    then: Mapping[_Name, Tensor],
    within: float = NEAR,
    may_be: Callable[[_Name, _Name], bool] = lambda new, old: True,
) -> dict[_Name, _Name]:
    """For each of `then`, the name of the nearest of as many elements, if that is `within` this share of its size."""
    mine, theirs = ({name: (t.numel(), sample_of(t)) for name, t in side.items()} for side in (now, then))
    found = {
        name: name
        for name, (count, sample) in theirs.items()
        if name in mine and mine[name][0] == count and apart(mine[name][1], sample) <= within and may_be(name, name)
    }
    for size in {count for name, (count, _) in theirs.items() if name not in found}:
        rows = [name for name, (count, _) in theirs.items() if count == size and name not in found]
        columns = [name for name, (count, _) in mine.items() if count == size and found.get(name) != name]
        if not columns:
            continue
        before, after = (torch.stack([side[n][1] for n in names]) for side, names in ((theirs, rows), (mine, columns)))
        gaps = torch.cdist(before, after, compute_mode="donot_use_mm_for_euclid_dist")
        shares = (gaps / torch.maximum(before.norm(dim=1)[:, None], after.norm(dim=1))).nan_to_num_(0.0)
        near, used = (shares <= within).nonzero(), set[int]()
        for row, column in near[shares[near[:, 0], near[:, 1]].sort(stable=True).indices].tolist():
            if rows[row] not in found and column not in used and may_be(columns[column], rows[row]):
                used.add(column)
                found[rows[row]] = columns[column]
    return found


def apart(first: Tensor, second: Tensor) -> float:
    """The distance of two vectors, as a share of the longer."""
    gap = float((first.double() - second.double()).norm())
    return gap and gap / float(max(first.double().norm(), second.double().norm()))


def sample_of(tensor: Tensor) -> Tensor:
    """A few elements would all be zero in the gradient of an embedding, so a large tensor gives its fingerprint."""
    if tensor.numel() > _SAMPLED or tensor.is_complex():
        return torch.cat([fingerprint(tensor, salt)[1:] for salt in range(_SALTS)]) / tensor.numel() ** 0.5
    return comparable(tensor).reshape(-1).double().nan_to_num(0, 0, 0)
