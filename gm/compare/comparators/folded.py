"""The scores that gm adds to a reference: all of them, folded into a few kB."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence

import msgspec
import torch

from gm.compare.alignment import apart
from gm.compare.comparators.base import Fields, structural, tensors_of
from gm.compare.comparators.elementwise import Elementwise
from gm.compare.kernel import clipped, limits
from gm.result import Difference
from gm.schema import Limit
from gm.tensors.folds import WIDTH, Fold, dilution


class Folded(Elementwise):
    """The field `rms` is that of the scores themselves. It says what the limit is worth, and is not compared."""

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
        detail = f"are off by about {apart(tensors_of(actual)[''], tensors_of(expected)['']):.2g} of their size"
        return [msgspec.structs.replace(found, kind="distance", detail=detail, index=None, actual=None, expected=None)]

    def sees(self, expected: Fields, limit: Limit, *, ignore_faint: bool) -> float:
        """Of a class whose scores have the typical size. Each of them falls into another sum."""
        tensors = tensors_of(expected)
        if sum(_lengths(expected)) <= WIDTH or not tensors["rms"]:
            return super().sees({"": tensors[""]}, limit, ignore_faint=ignore_faint)
        return clipped(float(limits(tensors[""], limit.bounds[""]).median() / tensors["rms"]))


def fields_of(folds: Sequence[Fold]) -> Fields:
    sums = torch.cat([each.sums for each in folds]).float()
    lengths = [each.length for each in folds]
    rms = math.hypot(*(each.norm for each in folds)) / max(1, sum(lengths)) ** 0.5
    return {"": sums, "rms": sums.new_tensor(rms), "lengths": json.dumps(lengths)}


def dilution_of(fields: Fields) -> float:
    return dilution(max(_lengths(fields)))


def _lengths(fields: Fields) -> list[int]:
    return json.loads(str(fields["lengths"]))
