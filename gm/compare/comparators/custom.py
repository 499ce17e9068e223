"""A user's own comparator: one function that says how far apart two outputs are."""

from __future__ import annotations

import bisect
import contextlib
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, runtime_checkable

import torch

from gm.compare.bounds import Calibration
from gm.compare.comparators.base import Comparator, Fields, Sample, absent_fields, field_path, structural, tensors_of
from gm.compare.kernel import clipped, limits
from gm.compare.weakest import weakest_slices
from gm.errors import Refusal
from gm.names import output_name
from gm.result import UNBOUNDED, Difference
from gm.schema import Bound, ComparatorSpec, Limit, Node, Tolerance
from gm.tensors import portable_rng
from gm.tensors.blocks import Block
from gm.tensors.kinds import is_inexact, widened
from gm.tensors.tree import ROOT, Tree, fields_under, rebuild

# The relative changes that a metric is tried on: from float32's last bit to a doubling.
_CHANGES = (*(float(f"{digit}e{power}") for power in range(-7, 0) for digit in (1, 2, 5)), 1.0)
_SCALES = (1, 10, 100)  # of the least limit: shakes that show a metric's own rounding, of which one may be lucky
_MARGIN = 8  # times that rounding: each of two machines may be a few steps off


@runtime_checkable
class Metric(Protocol):
    """A comparator of your own. gm measures the distance that rounding noise causes, and sets the limit from it."""

    def distance(self, actual: Any, expected: Any) -> float:
        """0 for outputs that count as equal, and larger the more they differ. Tensors are on the CPU."""


class Custom(Comparator):
    kind = "custom"

    def __init__(self, metric: Metric, node: Node | None = None) -> None:
        self.metric = metric
        self._node = node

    @property
    def spec(self) -> ComparatorSpec:
        return ComparatorSpec(self.kind, {"name": type(self.metric).__name__})

    def at(self, node: Node) -> Custom:
        """The metric is given the output in its own nesting, so it needs to know its place."""
        return Custom(self.metric, node)

    def takes(self, node: Node, tree: Tree) -> bool:
        return True

    def bounds(self, expected: Fields, samples: Sequence[Sample], calibration: Calibration) -> dict[str, Bound]:
        floats = [tensor for tensor in tensors_of(expected).values() if is_inexact(tensor)]
        dtype = floats[0].dtype if floats else torch.float32
        shaken = (_shaken(expected, calibration, inwards=inwards) for inwards in (False, True))
        limit, noise = self._first_finite(shaken, expected), dict[str, float]()
        limit = max(limit, _MARGIN * self._own_rounding(expected, calibration))
        for sample in samples:
            if sample.fields.keys() == expected.keys():
                distance = self._first_finite([sample.fields], expected)
                noise[sample.probe] = max(noise.get(sample.probe, 0.0), clipped(distance))
                limit = max(limit, calibration.rule(dtype, sample.coarse, math.inf).margin * sample.scale * distance)
        return {"": Bound(0.0, clipped(limit), noise=noise)}

    def differences(self, path: str, actual: Fields, expected: Fields, limit: Limit) -> list[Difference]:
        if absent := absent_fields(path, actual, expected):
            return absent
        for field, before in tensors_of(expected).items():  # a metric would broadcast another axis away
            if isinstance(now := actual[field], torch.Tensor) and now.ndim != before.ndim:
                detail = f"has shape {list(now.shape)}, expected {list(before.shape)}"
                return [structural(field_path(path, field), detail)]
        distance, most = self._distance(actual, expected), limit.bounds[""].atol
        ratio = clipped(distance / most if most else 0.0 if distance == 0 else math.inf)
        detail = f"{type(self.metric).__name__} distance {distance:.3g}, limit {most:.3g}"
        return [
            Difference(
                path=path,
                kind="distance",
                ratio=ratio,
                detail=detail,
                error=clipped(distance),
                limit=most,
                source=limit.source,
            )
        ]

    def agrees(self, actual: Fields, expected: Fields, limit: Limit) -> bool:
        if not any(bool(t.any()) for t in tensors_of(actual).values() if is_inexact(t)):
            # gm tries all zeros at recording. A metric that cannot take them does not pass them.
            with contextlib.suppress(Exception):
                return super().agrees(actual, expected, limit)
            return False
        return super().agrees(actual, expected, limit)

    def sees(self, expected: Fields, limit: Limit, *, ignore_faint: bool) -> float:
        """Try the metric on copies in which the weakest slice of an axis is scaled."""
        floats = {field: tensor for field, tensor in tensors_of(expected).items() if is_inexact(tensor)}
        worst = -1
        for field, tensor in floats.items():
            for block in weakest_slices(tensor, ignore_faint=ignore_faint):
                fails = functools.partial(self._fails_scaled, expected, limit, field, block)
                if worst < 0 or not fails(_CHANGES[worst]):
                    worst = bisect.bisect_left(_CHANGES, True, worst + 1, key=fails)
                if worst == len(_CHANGES):
                    return UNBOUNDED
        return _CHANGES[worst] if worst >= 0 else 0.0

    def own_limit(self, expected: Fields, measured: Limit, tolerance: Tolerance) -> Limit:
        size = self._distance(self.blank(expected), expected) if tolerance.rtol else 0.0
        return Limit("user", {"": Bound(0.0, tolerance.atol + tolerance.rtol * size)}, dtypes=measured.dtypes)

    def _own_rounding(self, expected: Fields, calibration: Calibration) -> float:
        """How far the metric's arithmetic is off. One minus a cosine moves in steps of a float32's last bit."""
        errors, floats = [0.0], {each.dtype for each in tensors_of(expected).values() if is_inexact(each)}
        for scale in _SCALES if floats == {torch.float32} else ():  # in 16 bits, the limit is far above it
            shaken = _cast_like(expected, _shaken(expected, calibration, inwards=False, scale=scale))
            with contextlib.suppress(Exception):  # it may hold float32 weights
                errors.append(abs(self._distance(shaken, expected) - self._distance(shaken, _wide(expected))))
        return max(filter(math.isfinite, errors))

    def _first_finite(self, versions: Iterable[Fields], expected: Fields) -> float:
        """A distance that is no number would give a limit that passes everything."""
        for version in versions:
            if math.isfinite(distance := self._distance(version, expected)):
                return distance
        name, path = type(self.metric).__name__, self._node.path if self._node else ROOT
        raise Refusal(
            None,
            path,
            f"{name}.distance gives {distance} for {output_name(path)} and a copy that differs by rounding alone, so "
            "it sets no limit. Make it finite there, as by clamping what it takes the logarithm of.",
        )

    def _fails_scaled(self, expected: Fields, limit: Limit, field: str, block: Block, change: float) -> bool:
        """A metric that cannot take the copy has not shown that it sees the change."""
        scaled = widened(tensors_of(expected)[field]).clone()
        scaled[block] *= 1 + change
        with contextlib.suppress(Exception):
            return not self._distance(expected | {field: scaled}, expected) <= limit.bounds[""].atol
        return False

    def _distance(self, actual: Fields, expected: Fields) -> float:
        return abs(float(self.metric.distance(self._nested(_cast_like(expected, actual)), self._nested(expected))))

    def _nested(self, fields: Fields) -> Any:
        assert self._node is not None, "a custom comparator is placed before it is used"
        copies = fields | {field: tensor.clone() for field, tensor in tensors_of(fields).items()}
        return rebuild(self._node, {path: copies[field] for field, path in fields_under(self._node).items()}.get)


def _cast_like(expected: Fields, actual: Fields) -> Fields:
    before = tensors_of(expected)
    return actual | {f: t.to(before[f].dtype) for f, t in tensors_of(actual).items() if is_inexact(before.get(f))}


def _wide(fields: Fields) -> Fields:
    return fields | {field: widened(tensor) for field, tensor in tensors_of(fields).items() if is_inexact(tensor)}


def _shaken(expected: Fields, calibration: Calibration, *, inwards: bool, scale: float = 1.0) -> Fields:
    """The output with every element moved by up to the least limit that it would get elementwise.

    `inwards` moves each towards zero, by half at most, so that a probability stays one.
    """
    shaken = dict(expected)
    for field, tensor in tensors_of(expected).items():
        if is_inexact(tensor):
            spread = torch.from_numpy(portable_rng.uniform("shake", tensor.numel())).view(tensor.shape) * 2 - 1
            wide, move = widened(tensor), scale * spread * limits(tensor, calibration.bound(tensor, ()))
            shaken[field] = wide - wide.sgn() * move.abs().minimum(wide.abs() / 2) if inwards else wide + move
    return shaken
