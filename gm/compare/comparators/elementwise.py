"""The default comparator: each element against the one at the same index."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from gm.compare.bounds import Calibration
from gm.compare.comparators.base import Comparator, Fields, Sample
from gm.compare.gain import is_float8
from gm.compare.kernel import within
from gm.schema import Bound, Limit, Node, Tolerance
from gm.tensors.tree import Tree


class Elementwise(Comparator):
    kind = "elementwise"

    def takes(self, node: Node, tree: Tree) -> bool:
        return not node.children

    def agrees(self, actual: Fields, expected: Fields, limit: Limit) -> bool:
        now, before = actual[""], expected[""]
        if (
            isinstance(now, Tensor)
            and isinstance(before, Tensor)
            and now.shape == before.shape
            and not is_float8(before)
        ):
            return within(now, before, limit.bounds.get(""))
        return super().agrees(actual, expected, limit)

    def own_limit(self, expected: Fields, measured: Limit, tolerance: Tolerance) -> Limit:
        return Limit("user", {"": Bound(tolerance.rtol, tolerance.atol)}, dtypes=measured.dtypes)


class Numbers(Elementwise):
    """A long list of Python floats, which are float64 whatever they were computed in."""

    def takes(self, node: Node, tree: Tree) -> bool:
        return node.kind == "numbers"

    def measure(self, expected: Fields, samples: Sequence[Sample], calibration: Calibration) -> Limit:
        return super().measure(expected, samples, replace(calibration, python_floats=True))
