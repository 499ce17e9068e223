"""The default comparator: each element against the one at the same index."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from gm.compare.bounds import Calibration
from gm.compare.comparators.base import Comparator, Fields, Sample, bounds_of, field_differences, limit_of
from gm.compare.kernel import within
from gm.result import Difference
from gm.schema import Bound, Limit, Node, Tolerance
from gm.tensors.tree import Tree


class Elementwise(Comparator):
    kind = "elementwise"

    def takes(self, node: Node, tree: Tree) -> bool:
        return not node.children

    def measure(self, expected: Fields, samples: Sequence[Sample], calibration: Calibration) -> Limit:
        return limit_of(calibration, bounds_of(expected, samples, calibration))

    def differences(self, path: str, actual: Fields, expected: Fields, limit: Limit) -> list[Difference]:
        return field_differences(path, actual, expected, limit)

    def agrees(self, actual: Fields, expected: Fields, limit: Limit) -> bool:
        now, before = actual[""], expected[""]
        if isinstance(now, Tensor) and isinstance(before, Tensor) and now.shape == before.shape:
            return within(now, before, limit.bounds.get(""))
        return super().agrees(actual, expected, limit)

    def own_limit(self, expected: Fields, measured: Limit, tolerance: Tolerance) -> Limit:
        return Limit("user", {"": Bound(tolerance.rtol, tolerance.atol)}, dtypes=measured.dtypes)
