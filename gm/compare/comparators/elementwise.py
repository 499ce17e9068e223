"""The default comparator: each element against the one at the same index."""

from __future__ import annotations

from torch import Tensor

from gm.compare.comparators.base import Comparator, Fields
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
