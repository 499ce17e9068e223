"""A small stand-in for a tensor that is too large to keep."""

from __future__ import annotations

import json
import math

import torch
from torch import Tensor

from gm.compare.comparators.base import (
    Comparator,
    Fields,
    field_sees,
    structural,
    tensors_of,
)
from gm.compare.kernel import clipped
from gm.compare.magnitudes import mask_threshold
from gm.compare.slices import largest_below, slice_counts
from gm.compare.weakest import SLICE_ELEMENTS
from gm.result import Difference
from gm.schema import Bound, Limit, Node, Tolerance
from gm.tensors import portable_rng
from gm.tensors.kinds import comparable, is_inexact
from gm.tensors.tree import Tree

_SAMPLE = 2_048  # elements: a change to 0.25% of a tensor shows in the sample 99 times in 100
_PROJECTIONS = 1_021  # prime, so that no row or channel of a tensor falls into one projection alone
_ROWS = 1_024  # of `_PROJECTIONS` elements each, summed at a time: 8 MB in float64
_MOST_FLOAT32 = torch.finfo(torch.float32).max


class Sketch(Comparator):
    """Keep a fixed sample of each large tensor, and random projections in which every element takes part."""

    kind = "sketch"

    def takes(self, node: Node, tree: Tree) -> bool:
        return isinstance(tree.leaves.get(node.path), Tensor)

    def keep(self, fields: Fields) -> Fields:
        tensor = fields[""]
        if not isinstance(tensor, Tensor) or tensor.numel() <= _SAMPLE + _PROJECTIONS:
            return fields
        flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
        spread = torch.from_numpy(portable_rng.uniform("sketch sample", _SAMPLE)).double()
        sample = flat[
            ((torch.arange(_SAMPLE, device="cpu") + spread) * (len(flat) / _SAMPLE)).long().clamp(max=len(flat) - 1)
        ]
        kept: Fields = {"shape": json.dumps(list(tensor.shape)), "sample": sample, "projections": _project(flat)}
        if not is_inexact(flat):
            return kept
        if (ceiling := mask_threshold(flat)) < math.inf:  # a mask's values drown the others in every sum
            kept["unmasked"] = _project(flat, ceiling)
        values = comparable(flat)
        kept["nonfinite"] = count = (~values.isfinite()).sum()
        return kept | ({"infinities": torch.stack([values.isneginf().sum(), values.isposinf().sum()])} if count else {})

    def lined_up(self, actual: Fields, expected: Fields) -> Fields:
        """A side lacks the unmasked sums if it has no mask, or is a golden that holds only the plain sums."""
        left_out = {"unmasked"} | ({"infinities"} - expected.keys())
        own = {field: leaf for field, leaf in actual.items() if field not in left_out}
        if "unmasked" in expected and "projections" in actual:
            own["unmasked"] = actual.get("unmasked", actual["projections"])
        return own

    def differences(self, path: str, actual: Fields, expected: Fields, limit: Limit) -> list[Difference]:
        if actual.get("shape") != expected.get("shape"):
            return [structural(path, f"has shape {_shape(actual)}, expected {_shape(expected)}")]
        return super().differences(path, actual, expected, limit)

    def sees(self, expected: Fields, limit: Limit, *, ignore_faint: bool) -> float:
        """The sample sees slices that it has enough of. A projection sees any, by the root of its share in the sum."""
        if "shape" not in expected:
            return super().sees(expected, limit, ignore_faint=ignore_faint)
        shape = json.loads(str(expected["shape"]))
        share = 1 / max(slice_counts(shape, SLICE_ELEMENTS))
        sums, sample = "unmasked" if "unmasked" in expected else "projections", tensors_of(expected)["sample"]
        sampled, projected = (field_sees(field, expected, limit, ignore_faint) for field in ("sample", sums))
        if sums == "projections" and is_inexact(sample) and mask_threshold(sample) < math.inf:
            projected = math.inf
        projected /= math.sqrt(min(1, max(share, _PROJECTIONS / math.prod(shape))))
        return clipped(min(projected, sampled if share * _SAMPLE >= SLICE_ELEMENTS else math.inf))

    def own_limit(self, expected: Fields, measured: Limit, tolerance: Tolerance) -> Limit:
        """A projection can cancel, so its limit is that of a typical element."""
        limit = super().own_limit(expected, measured, tolerance)
        for field in ("projections", "unmasked"):
            if isinstance(sums := expected.get(field), Tensor) and is_inexact(sums):
                typical = tolerance.atol + tolerance.rtol * float(sums.double().square().mean().sqrt())
                limit.bounds[field] = Bound(0.0, 4 * typical)  # four deviations cover a thousand sums
        return limit

    def is_finite(self, fields: Fields) -> bool:
        count = fields.get("nonfinite")
        return super().is_finite(fields) and not (isinstance(count, Tensor) and bool(count))


def _shape(fields: Fields) -> str:
    leaf = fields.get("shape", fields.get("", ""))
    return str(list(leaf.shape)) if isinstance(leaf, Tensor) else leaf


def _project(flat: Tensor, ceiling: float = math.inf) -> Tensor:
    """Sums with random signs, scaled to the size of one element. Integers are summed exactly, with random weights.

    Values of the size `ceiling` or more count as zero.
    """
    exact = not is_inexact(flat)
    total = torch.zeros(_PROJECTIONS, dtype=torch.int64 if exact else torch.float64, device="cpu")
    for number, chunk in enumerate(flat.split(_ROWS * _PROJECTIONS)):
        draws = torch.from_numpy(portable_rng.words(f"sketch {number}", len(chunk)).view("int32"))
        chunk = chunk if ceiling == math.inf else chunk.double().masked_fill(chunk.double().abs() >= ceiling, 0)
        terms = chunk.long() * (draws | 1) if exact else chunk.double().nan_to_num(0.0, 0.0, 0.0) * (draws | 1).sign()
        total += torch.nn.functional.pad(terms, (0, -len(terms) % _PROJECTIONS)).view(-1, _PROJECTIONS).sum(0)
    if exact:
        return total
    scaled, most = total * (_PROJECTIONS / len(flat)) ** 0.5, torch.finfo(flat.dtype).max
    if largest_below(flat, math.inf) <= _MOST_FLOAT32:  # so that a float64 pass gives the sums of the real one
        most = min(most, _MOST_FLOAT32)
    return scaled.clamp(-most, most).to(flat.dtype)  # those of a mask of `finfo.min` would overflow
