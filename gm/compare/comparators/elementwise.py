"""The default comparator: each element against the one at the same index."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from gm.compare.bounds import Calibration
from gm.compare.comparators.base import Comparator, Fields, Sample
from gm.compare.gain import overall_limit
from gm.compare.kernel import is_equal, within
from gm.schema import Bound, Limit, Node, Tolerance
from gm.tensors.tree import Tree


class Elementwise(Comparator):
    kind = "elementwise"

    def takes(self, node: Node, tree: Tree) -> bool:
        return not node.children

    def agrees(self, actual: Fields, expected: Fields, limit: Limit) -> bool:
        now, before = actual[""], expected[""]
        if not isinstance(now, Tensor) or not isinstance(before, Tensor) or now.shape != before.shape:
            return super().agrees(actual, expected, limit)
        if now.dtype == before.dtype and is_equal(now, before):
            return True
        if not within(now, before, bound := limit.bounds.get("")):
            return False
        overall = overall_limit(before, bound, limit.source)
        return not (overall and overall.difference("", now))

    def own_limit(self, expected: Fields, measured: Limit, tolerance: Tolerance) -> Limit:
        return Limit("user", {"": Bound(tolerance.rtol, tolerance.atol)}, dtypes=measured.dtypes)


class Numbers(Elementwise):
    """A long list of Python floats, which are float64 whatever they were computed in."""

    def takes(self, node: Node, tree: Tree) -> bool:
        return node.kind == "numbers"

    def measure(self, expected: Fields, samples: Sequence[Sample], calibration: Calibration) -> Limit:
        return super().measure(expected, samples, replace(calibration, python_floats=True))
