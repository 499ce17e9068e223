"""The scores that gm adds to a reference: all of them, folded into a few kB."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence

import msgspec
import torch

from gm.compare.alignment import apart
from gm.compare.comparators.base import Fields, structural, tensors_of
from gm.compare.comparators.elementwise import Elementwise
from gm.compare.kernel import clipped, limits
from gm.result import Difference
from gm.schema import Limit
from gm.tensors.folds import WIDTH, Fold

# Of their size. A smaller change that flips nothing is most likely a fault, and a larger one most likely a refactor.
_FAR = 0.25
_SAME_MOMENTS = 1e-5  # of the norm: the float32 noise of the deepest models, as when traces are aligned


class Folded(Elementwise):
    """Only the sums and their `lengths` are compared. The other fields tell a refactor from a fault."""

    kind = "folded"

    def agrees(self, actual: Fields, expected: Fields, limit: Limit) -> bool:
        return actual["lengths"] == expected["lengths"] and super().agrees(actual, expected, limit)

    def differences(self, path: str, actual: Fields, expected: Fields, limit: Limit) -> list[Difference]:
        now, before = _lengths(actual), _lengths(expected)
        if now != before:
            return [structural(path, f"are {sum(now):,} numbers, expected {sum(before):,}")]
        (found,) = super().differences(path, {"": actual[""]}, {"": expected[""]}, limit)
        if sum(before) <= WIDTH:
            return [found]
        detail = f"are off by about {_distance(actual, expected):.2g} of their size"
        return [msgspec.structs.replace(found, kind="distance", detail=detail, index=None, actual=None, expected=None)]

    def sees(self, expected: Fields, limit: Limit, *, ignore_faint: bool) -> float:
        """Of a class whose scores have the typical size. Each of them falls into another sum."""
        sums, count, norm = tensors_of(expected)[""], sum(_lengths(expected)), _moments(expected)[0]
        if count <= WIDTH or not norm:
            return super().sees({"": sums}, limit, ignore_faint=ignore_faint)
        return clipped(float(limits(sums, limit.bounds[""]).median()) * count**0.5 / norm)


def fields_of(folds: Sequence[Fold], ranks: int | None, *, is_outside: bool) -> Fields:
    """`ranks` is a hash of the classes' order, if only that decides. `is_outside` says that NumPy or Python does."""
    squares, *by_class = torch.stack([each.moments for each in folds]).sum(0).tolist()
    moments = [float(f"{each:.7g}") for each in (squares**0.5, *by_class)]
    constants = {"lengths": [each.length for each in folds], "moments": moments, "ranks": ranks, "outside": is_outside}
    sums = torch.cat([each.sums for each in folds]).float()
    return {"": sums, **{field: json.dumps(value) for field, value in constants.items()}}


def are_rearranged(actual: Fields, expected: Fields) -> bool:
    """Whether they are the same rows of scores in another order."""
    now, before = _moments(actual), _moments(expected)
    is_same = all(abs(a - b) <= _SAME_MOMENTS * (before[0] + abs(b)) for a, b in zip(now, before, strict=True))
    return is_same and sum(_lengths(actual)) == sum(_lengths(expected)) and _distance(actual, expected) > _FAR


def are_rescaled(actual: Fields, expected: Fields) -> bool:
    """Whether they are quite other scores that rank the classes as before, as a softmax or a square does."""
    is_alike = all(actual[field] == expected[field] for field in ("lengths", "ranks")) and expected["ranks"] != "null"
    return is_alike and _distance(actual, expected) > _FAR


def dilution_of(fields: Mapping[str, object]) -> float:
    """How many times larger than in a plain comparison the change of a single score has to be, to be seen."""
    return math.sqrt(max(1.0, max(_lengths(fields)) / WIDTH))


def _distance(actual: Fields, expected: Fields) -> float:
    now, before = tensors_of(actual)[""], tensors_of(expected)[""]
    return apart(now, before) if now.shape == before.shape else 1.0


def _moments(fields: Fields) -> list[float]:
    return json.loads(str(fields["moments"]))


def _lengths(fields: Mapping[str, object]) -> list[int]:
    return json.loads(str(fields["lengths"]))
