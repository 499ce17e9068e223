"""8-bit images, in which rounding noise moves a few values by one level."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gm.compare.bounds import DEFAULT_SHARE, Calibration
from gm.compare.comparators.base import Comparator, Fields, Sample, field_sees, leaf_difference, tensors_of
from gm.compare.kernel import clipped
from gm.result import Difference
from gm.schema import Bound, Limit, Node, Tolerance
from gm.tensors.tree import Tree

UNROUNDED = "unrounded"  # the field of a float64 pass that holds the levels before their rounding
_LEAST_SHARE = 2e-3  # of the values: float32 noise of 8e-6 moves so many, and a change of 0.1% about 60 times as many
_LEAST_COUNT = 3  # values, for a small image, in which one or two move by luck
_PEAK = 8  # the largest of many errors, in units of their mean: 6 deviations of a normal distribution


class Pixels(Comparator):
    """The share of values that round the other way is the mean error in levels, so it is limited as an error is.

    Two float64 passes are also compared by their levels before the rounding, where gm has found those.
    """

    kind = "pixels"
    replaces = "picks"  # the reference has the levels before their rounding

    def takes(self, node: Node, tree: Tree) -> bool:
        return node.kind == "image"

    def measure(self, expected: Fields, samples: Sequence[Sample], calibration: Calibration) -> Limit:
        pixels = tensors_of(expected)[""]
        share, levels = least_share(pixels), 1.0
        if not calibration.measured:
            error = DEFAULT_SHARE[calibration.precision] * _mean(pixels)
            share, levels = max(share, error), max(levels, error + 0.5)
        for sample in (sample for sample in samples if not sample.tipped):
            other = sample.fields.get("")
            if isinstance(other, Tensor) and other.shape == pixels.shape and pixels.numel():
                moved = (other.int() - pixels.int()).abs()
                mean, most = _mean(moved), int(moved.max())
                factor = sample.scale * calibration.rule(torch.float32, sample.coarse, mean / 255).margin
                share = max(share, factor * mean)
                levels = max(levels, most, factor * (most - 1 + min(1, _PEAK * mean)))
        own = super().measure(expected, samples, calibration)
        bounds = own.bounds | {"": Bound(0.0, float(math.ceil(levels)))}
        return Limit(own.source, bounds, {"moved": min(1.0, float(f"{share:.2g}"))})

    def differences(self, path: str, actual: Fields, expected: Fields, limit: Limit) -> list[Difference]:
        found = [leaf_difference(path, actual[""], expected[""], limit.bounds.get(""), limit.source)]
        now, before = actual[""], expected[""]
        if found[0].failed or not isinstance(now, Tensor) or not isinstance(before, Tensor):
            return found
        found = [_moved(path, now, before, limit)]  # one level is always near its limit, and says nothing
        if UNROUNDED in actual and UNROUNDED in expected and UNROUNDED in limit.bounds:
            bound = limit.bounds[UNROUNDED]
            found.append(leaf_difference(path, actual[UNROUNDED], expected[UNROUNDED], bound, limit.source))
        return found

    def sees(self, expected: Fields, limit: Limit, *, ignore_faint: bool) -> float:
        """A row that grows by a share moves that share of its mean level of its values."""
        if UNROUNDED in expected:
            return field_sees(UNROUNDED, expected, limit, ignore_faint)
        pixels, share = tensors_of(expected)[""], limit.shares.get("moved", 1.0)
        levels = limit.bounds[""].atol + 1
        in_one_row = share * max(pixels.shape)
        return clipped((in_one_row if in_one_row < 1 else levels) / max(_mean(pixels), 1.0))

    def own_limit(self, expected: Fields, measured: Limit, tolerance: Tolerance) -> Limit:
        """A user's tolerance is in levels, and holds for any number of values."""
        return Limit("user", {"": Bound(tolerance.rtol, tolerance.atol)}, {"moved": 1.0})


def least_share(pixels: Tensor) -> float:
    return max(_LEAST_SHARE, _LEAST_COUNT / max(pixels.numel(), 1))


def _moved(path: str, actual: Tensor, expected: Tensor, limit: Limit) -> Difference:
    count, total = int((actual != expected).sum()), expected.numel()
    allowed = math.ceil(limit.shares.get("moved", 0.0) * total)
    return Difference(
        path=path,
        kind="distance",
        ratio=clipped(count / max(allowed, 0.5)),
        detail=f"{count:,} of the image's {total:,} values differ, and rounding explains {allowed:,}",
        error=count / max(total, 1),
        limit=allowed / max(total, 1),
        source=limit.source,
    )


def _mean(levels: Tensor) -> float:
    return float(levels.double().mean()) if levels.numel() else 0.0
