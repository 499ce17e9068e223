"""What is kept of the values that one decision was made by."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gm.compare.comparators.base import Fields
from gm.compare.comparators.folded import fields_of
from gm.run.operators import Call
from gm.tensors.folds import WIDTH, Fold, joined

# Whether the largest is the best, or the argument that says so.
_BY_RANK: dict[str, bool | str] = {"argmax": True, "max": True, "argmin": False, "min": False}
_BY_RANK |= {"topk": "largest", "sort": "descending"}
_RANKED_CALLS, _RANKED = 4, 1 << 14  # decisions with one number of classes, and scores of each, that are sorted
_FEWEST_LOSERS = 8  # beyond the second class. Unrelated scores rank so many alike once in 256 at most
_PRIME = 2**31 - 1


@dataclass
class Kept:
    values: Tensor | Fold  # a few are folded only if they are wanted, which saves waiting for a GPU
    axis: int  # of the classes
    step: int
    node: int | None  # in the lineage
    first: int  # the number of the first that was taken from the same place in the same memory
    ranks: Tensor | None = None  # [row, class], of some rows, if nothing but the order of the classes decides
    is_outside: bool = False  # the values themselves went to NumPy or Python

    def __post_init__(self) -> None:
        assert isinstance(self.values, Tensor)
        self.values = self.values.detach().clone() if self.values.numel() <= WIDTH else Fold.of(self.values, self.axis)

    @functools.cached_property
    def fold(self) -> Fold:
        return Fold.of(self.values.cpu(), self.axis) if isinstance(self.values, Tensor) else self.values


class Ranker:
    def __init__(self) -> None:
        self._calls = Counter[int]()

    def of(self, call: Call, values: Tensor) -> Tensor | None:
        """The classes of the first rows, from the best down. None unless the call goes by that order alone."""
        if (way := _BY_RANK.get(call.operator.name)) is None or not values.numel():
            return None
        axis = call.argument("dim")
        rows = values.reshape(1, -1) if axis is None or not values.ndim else values.movedim(axis, -1)
        self._calls[classes := rows.shape[-1]] += 1
        if self._calls[classes] > _RANKED_CALLS:
            return torch.zeros(0, classes, dtype=torch.int64, device="cpu")
        rows, is_largest = rows.reshape(-1, classes), way if isinstance(way, bool) else call.argument(way)
        return rows[: 1 + _RANKED // classes].sort(stable=True, dim=1, descending=is_largest).indices


def summary_of(members: Sequence[Kept]) -> Fields:
    own = list(_once_each(members))
    ranks = [each.ranks.cpu() for each in own if each.ranks is not None]
    is_ranked = len(ranks) == len(own) and sum(each[:, 2:].numel() for each in ranks) >= _FEWEST_LOSERS
    hashed = sum(place * _hash_of(each) for place, each in enumerate(ranks, 1)) if is_ranked else None
    return fields_of(joined(each.fold for each in own), hashed, is_outside=any(each.is_outside for each in own))


def _once_each(members: Sequence[Kept]) -> Iterable[Kept]:
    """A kernel that is no operator may have written into a tensor between two decisions."""
    last: dict[int, Kept] = {}
    for each in members:
        if each.first not in last or not torch.equal(each.fold.sums, last[each.first].fold.sums):
            last[each.first] = each
            yield each


def _hash_of(ranks: Tensor) -> int:
    places = torch.arange(1, ranks.shape[1] + 1, device="cpu")
    return int(((ranks * places % _PRIME) ** 2 % _PRIME).sum())
