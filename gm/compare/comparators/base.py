"""What every comparator does: keep part of an output, measure its limit, and find how far another is from it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from gm.compare.bounds import Calibration, Error
from gm.compare.gain import overall_limit
from gm.compare.kernel import errors, find_worst
from gm.compare.weakest import has_large_slices, least_change
from gm.result import UNBOUNDED, Difference
from gm.schema import Bound, ComparatorSpec, Limit, Node, Role, Tolerance
from gm.tensors.blocks import parts_of
from gm.tensors.kinds import comparable, is_inexact
from gm.tensors.tree import Leaf, Tree, fields_under

Fields = dict[str, Leaf]  # an output's leaves by field; a lone tensor's field is ""


@dataclass(frozen=True)
class Sample:
    """An output as one noise probe gave it."""

    probe: str
    coarse: bool
    fields: Fields
    tipped: bool = False  # its decisions were left free, so it says nothing of rounding noise
    scale: float = 1.0  # multiplies what this sample needs of a limit

    def error(self, values: Tensor) -> Error:
        return Error(self.probe, self.coarse, values.__getitem__, self.scale)

    def error_between(self, own: Tensor, expected: Tensor) -> Error:
        return Error(self.probe, self.coarse, lambda block: errors(own[block], expected[block]), self.scale)


class Comparator(ABC):
    """A subclass needs `kind`, `takes` and an entry in `rules.COMPARATORS`.

    By default the fields that `keep` stores are measured and compared element by element, after `lined_up`.
    """

    kind: ClassVar[str]
    replaces: ClassVar[Role | None] = None  # the scores that a reference does without, beside such an output

    @classmethod
    def restored(cls, options: Mapping[str, Any]) -> Comparator:
        """The comparator of a golden, from the options of its `spec`."""
        return cls(**options)

    @property
    def spec(self) -> ComparatorSpec:
        """All that is needed to make this comparator again from a record."""
        return ComparatorSpec(self.kind)

    @property
    def suits(self) -> str:
        """A sentence on what it takes, for the error when it took nothing."""
        return ""

    def given(self, tree: Tree, inputs: Mapping[str, Tensor] | None) -> Comparator:
        """The comparator for one result and the inputs that it came from, which are None for plain values."""
        return self

    def at(self, node: Node) -> Comparator:
        """The comparator for the node that it took."""
        return self

    @abstractmethod
    def takes(self, node: Node, tree: Tree) -> bool:
        """Whether this node can be judged as one output. If not, the comparator is offered its children."""

    def claim(self, node: Node, layout: Node) -> dict[str, str]:
        """The paths of the leaves that the output consists of, by field."""
        return fields_under(node)

    def keep(self, fields: Fields) -> Fields:
        """What is stored and compared."""
        return fields

    def measure(self, expected: Fields, samples: Sequence[Sample], calibration: Calibration) -> Limit:
        """The limit that the samples call for. A tipped decision never widens a bound."""
        bounds = self.bounds(expected, [sample for sample in samples if not sample.tipped], calibration)
        shares = {} if calibration.exact_rows else self.shares(expected, samples, bounds, calibration)
        return Limit("measured" if calibration.measured else "default", bounds, shares)

    def bounds(self, expected: Fields, samples: Sequence[Sample], calibration: Calibration) -> dict[str, Bound]:
        """A bound for each floating-point field."""
        samples = [replace(sample, fields=self.lined_up(sample.fields, expected)) for sample in samples]
        bounds = {}
        for field, tensor in tensors_of(expected).items():
            if is_inexact(tensor):
                pairs = [(sample, tensors_of(sample.fields).get(field)) for sample in samples]
                found = [s.error_between(t, tensor) for s, t in pairs if t is not None and t.shape == tensor.shape]
                bounds[field] = calibration.bound(tensor, found)
        return bounds

    def shares(
        self, expected: Fields, samples: Sequence[Sample], bounds: dict[str, Bound], calibration: Calibration
    ) -> dict[str, float]:
        """The shares of rows that may differ. These samples include the tipped ones."""
        return {}

    def differences(self, path: str, actual: Fields, expected: Fields, limit: Limit) -> list[Difference]:
        """How far `actual` is from `expected`, whether or not that is over the limit."""
        actual = self.lined_up(actual, expected)
        return absent_fields(path, actual, expected) or [
            field_difference(field_path(path, field), actual[field], leaf, limit.bounds.get(field), limit.source)
            for field, leaf in expected.items()
        ]

    def sees(self, expected: Fields, limit: Limit, *, ignore_faint: bool) -> float:
        """The smallest relative change of a whole row, column or channel that fails, for the worst of them."""
        return max((field_sees(field, expected, limit, ignore_faint) for field in expected), default=0.0)

    def agrees(self, actual: Fields, expected: Fields, limit: Limit) -> bool:
        return not any(difference.failed for difference in self.differences("", actual, expected, limit))

    def lined_up(self, actual: Fields, expected: Fields) -> Fields:
        """The fields of `actual` whose elements can be set against the expected ones, in their order."""
        return actual

    def own_limit(self, expected: Fields, measured: Limit, tolerance: Tolerance) -> Limit:
        """The limit under a user's own `rtol` and `atol`. A tolerance of 0 lets no row differ either."""
        shares = measured.shares if tolerance.rtol or tolerance.atol else {}
        bounds = {field: Bound(tolerance.rtol, tolerance.atol) for field in measured.bounds}
        return Limit("user", bounds, shares, measured.dtypes)

    def blank(self, expected: Fields) -> Fields:
        """The output with all its floating-point values zero, which a limit that means something must fail."""
        return {field: zeros(leaf) if is_inexact(leaf) else leaf for field, leaf in expected.items()}

    def is_finite(self, fields: Fields) -> bool:
        parts = (part for tensor in tensors_of(fields).values() if is_inexact(tensor) for part in parts_of(tensor))
        return all(bool(comparable(part).isfinite().all()) for part in parts)


def tensors_of(fields: Fields) -> dict[str, Tensor]:
    return {field: leaf for field, leaf in fields.items() if isinstance(leaf, Tensor)}


def zeros(leaf: Leaf) -> Leaf:
    return torch.zeros_like(leaf) if isinstance(leaf, Tensor) else leaf


def field_path(path: str, field: str) -> str:
    return path if not field else field if path == "output" else f"{path}.{field}"


def structural(path: str, detail: str) -> Difference:
    return Difference(path=path, kind="structure", ratio=UNBOUNDED, detail=detail)


def field_difference(path: str, actual: Leaf, expected: Leaf, bound: Bound | None, source: str) -> Difference:
    """Element against element, and then as a whole if the elements' limit is too wide to see a gain."""
    found = leaf_difference(path, actual, expected, bound, source)
    if found.failed or not found.ratio or not isinstance(actual, Tensor):
        return found
    overall = overall_limit(expected, bound, source)
    return (overall and overall.difference(path, actual)) or found


def field_sees(field: str, expected: Fields, limit: Limit, ignore_faint: bool) -> float:
    tensor, bound = expected[field], limit.bounds.get(field)
    if bound is None or not isinstance(tensor, Tensor):
        return 0.0
    overall = overall_limit(tensor, bound, limit.source) if has_large_slices(tensor) else None
    return least_change(tensor, bound, ignore_faint=ignore_faint, overall=overall)


def absent_fields(path: str, actual: Fields, expected: Fields) -> list[Difference]:
    gone = [structural(field_path(path, field), "is gone") for field in expected if field not in actual]
    return gone + [structural(field_path(path, field), "is new") for field in actual if field not in expected]


def leaf_difference(
    path: str, actual: Leaf, expected: Leaf, bound: Bound | None, source: str, *, equal_nan: bool = True
) -> Difference:
    if not isinstance(actual, Tensor) or not isinstance(expected, Tensor):
        return _constant_difference(path, actual, expected)
    if actual.shape != expected.shape:
        return structural(path, f"has shape {list(actual.shape)}, expected {list(expected.shape)}")
    if expected.numel() == 0:
        return Difference(path=path, kind="values", ratio=0.0)
    worst = find_worst(actual, expected, bound, equal_nan=equal_nan)
    return Difference(
        path=path,
        kind="values",
        ratio=worst.ratio,
        count=worst.count,
        total=expected.numel(),
        index=worst.index,
        actual=_shown(actual[worst.index], expected.dtype),
        expected=_shown(expected[worst.index], expected.dtype),
        error=worst.error,
        limit=worst.limit,
        source=source,
    )


def _constant_difference(path: str, actual: Leaf, expected: Leaf) -> Difference:
    now, before = (leaf[:200] if isinstance(leaf, str) else "a tensor" for leaf in (actual, expected))
    if not isinstance(actual, str) or not isinstance(expected, str):
        return structural(path, f"is {now}, expected {before}")
    ratio = 0.0 if actual == expected else UNBOUNDED
    return Difference(path=path, kind="values", ratio=ratio, detail=f"is {now}, expected {before}")


def _shown(element: Tensor, stored: torch.dtype) -> str:
    value = element.item()
    digits = 17 if stored in (torch.float64, torch.complex128) else 8
    return f"{value:.{digits}g}" if is_inexact(element) else str(value)
