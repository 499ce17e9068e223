"""A case's `compare` and `tolerance` options: which comparator and whose limit each output gets."""

from __future__ import annotations

import fnmatch
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gm.compare.comparators.base import Comparator
from gm.compare.comparators.choices import Choices
from gm.compare.comparators.custom import Custom, Metric
from gm.compare.comparators.detections import Detections
from gm.compare.comparators.elementwise import Elementwise
from gm.compare.comparators.folded import Folded
from gm.compare.comparators.masked import Masked
from gm.compare.comparators.pixels import Pixels
from gm.compare.comparators.sketch import Sketch
from gm.compare.comparators.unordered import Unordered
from gm.errors import StoreError, UsageError
from gm.schema import ComparatorSpec, Tolerance
from gm.tensors.kinds import is_inexact
from gm.tensors.tree import ROOT

COMPARATORS: tuple[type[Comparator], ...] = (
    Elementwise,
    Detections,
    Unordered,
    Choices,
    Sketch,
    Masked,
    Pixels,
    Folded,
)


_FLOAT_BYTES = 4  # floats count as float32, so that every precision and the reference agree on what is large


@dataclass(frozen=True)
class Sketching:
    """Which tensors are kept as sketches although `compare` does not name them."""

    above_bytes: float
    recorded: Callable[[], Mapping[str, bool]]  # by path: whether the golden has a sketch

    def takes(self, path: str, leaf: object, *, has_tolerance: bool) -> bool:
        """A user's tolerance speaks of each element, which a sketch cannot hold it to."""
        if not isinstance(leaf, Tensor):
            return False
        size = _FLOAT_BYTES * (1 + leaf.is_complex()) if is_inexact(leaf) else leaf.element_size()
        return self.recorded().get(path, not has_tolerance and leaf.numel() * size > self.above_bytes)


@dataclass(frozen=True)
class Rules:
    compare: dict[str, Comparator] = field(default_factory=dict)
    tolerance: dict[str, Tolerance] = field(default_factory=dict)
    blanket: Tolerance | None = None  # a tolerance that names no path
    sketching: Sketching | None = None

    @classmethod
    def parse(cls, compare: object = None, tolerance: object = None) -> Rules:
        by_path = compare if isinstance(compare, Mapping) else {} if compare is None else {ROOT: compare}
        comparators = {_pattern(path): _comparator(value) for path, value in by_path.items()}
        if isinstance(tolerance, Mapping) and not tolerance.keys() & {"rtol", "atol"}:
            return cls(comparators, {_pattern(path): _tolerance(value) for path, value in tolerance.items()})
        return cls(comparators, {}, None if tolerance is None else _tolerance(tolerance))


def patterns_for(path: str, patterns: Mapping[str, object]) -> list[str]:
    """The patterns that match a path: the one that is the path itself, then globs in the order given."""
    found = [pattern for pattern in patterns if pattern == path or fnmatch.fnmatchcase(path, pattern)]
    return sorted(found, key=lambda pattern: pattern != path)


def comparator_from(spec: ComparatorSpec) -> Comparator:
    for kind in COMPARATORS:
        if kind.kind == spec.kind:
            try:
                return kind.restored(spec.options)
            except TypeError:
                break
    raise StoreError(f"This gm has no comparator {spec.kind!r} with the options {spec.options}. Upgrade gm-goldens.")


def _pattern(path: object) -> str:
    """`output[0].boxes` and `0.boxes` are the same path."""
    return re.sub(r"\[(\d+|\*)\]", r".\1", str(path)).removeprefix(f"{ROOT}.").lstrip(".") or ROOT


def _comparator(value: object) -> Comparator:
    if isinstance(value, type):
        raise UsageError(f"`compare` takes a comparator, not its class. Write {value.__name__}().")
    if isinstance(value, Comparator):
        return value
    if isinstance(value, Metric):
        return Custom(value)
    names = ", ".join(f"gm.{kind.__name__}" for kind in COMPARATORS if kind not in (Elementwise, Pixels))
    raise UsageError(
        f"`compare` was given {value!r}. It takes an instance of {names}, "
        "or an object with a method `distance(actual, expected)`, alone or in a dict by output path."
    )


def _tolerance(value: Any) -> Tolerance:
    if isinstance(value, Tolerance):
        value = {"rtol": value.rtol, "atol": value.atol}
    if isinstance(value, (int, float)) and value == 0:
        value = {"atol": 0}
    if isinstance(value, Mapping) and value and value.keys() <= {"rtol", "atol"}:
        numbers = [value.get("rtol", 0), value.get("atol", 0)]
        if all(isinstance(number, (int, float)) and 0 <= number < math.inf for number in numbers):
            return Tolerance(*map(float, numbers))
    raise UsageError(
        f"`tolerance` was given {value!r}. Write {{'rtol': 1e-4, 'atol': 1e-5}} with numbers from 0 up, alone or in "
        "a dict by output path."
    )
