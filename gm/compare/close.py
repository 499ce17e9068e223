"""Two live values against each other, by the rule of `torch.testing.assert_close`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gm.compare.comparators.base import absent_fields, leaf_difference, structural
from gm.compare.kernel import all_close
from gm.errors import UsageError
from gm.result import Difference
from gm.schema import Bound
from gm.tensors.kinds import comparable, dtype_name, is_dense
from gm.tensors.tree import ROOT, Leaf, flatten, itemised, leaves_as_given

# As in torch.testing.assert_close: (rtol, atol) by the width of a real number. Every other dtype is exact.
_DEFAULTS = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
    torch.complex32: (1e-3, 1e-5),
    torch.complex64: (1.3e-6, 1e-5),
    torch.complex128: (1e-7, 1e-7),
}


@dataclass(frozen=True)
class Closeness:
    """The keywords of `torch.testing.assert_close`."""

    rtol: float | None
    atol: float | None
    equal_nan: bool
    allow_subclasses: bool
    check_device: bool
    check_dtype: bool
    check_layout: bool
    check_stride: bool


def not_close(actual: object, expected: object, rule: Closeness) -> list[Difference]:
    rtol, atol = rule.rtol, rule.atol
    if (rtol is None) != (atol is None) or not all((number or 0) >= 0 for number in (rtol, atol)):
        raise UsageError(f"Give both rtol and atol, from 0 up, or neither. They are {rtol} and {atol}.")
    given = None if rtol is None or atol is None else (rtol, atol)
    now, before = (itemised(tree, tree.leaves).leaves for tree in map(flatten, (actual, expected)))
    if now.keys() != before.keys():
        return absent_fields(ROOT, now, before)
    if rule.check_device or rule.check_layout or rule.check_stride or not rule.allow_subclasses:
        own, theirs = leaves_as_given(actual), leaves_as_given(expected)
        paths = (path for path in own if path in theirs)
        if unlike := [found for path in paths for found in _unlike(path, own[path], theirs[path], rule)]:
            return unlike
    return [found for path, leaf in before.items() if (found := _compare(path, now[path], leaf, given, rule))]


def _unlike(path: str, actual: object, expected: object, rule: Closeness) -> Iterator[Difference]:
    if not rule.allow_subclasses and type(actual) is not type(expected):
        yield structural(path, f"is a {type(actual).__name__}, expected a {type(expected).__name__}")
    if not isinstance(actual, Tensor) or not isinstance(expected, Tensor):
        return
    if rule.check_device and actual.device != expected.device:
        yield structural(path, f"is on {actual.device}, expected {expected.device}")
    if rule.check_layout and actual.layout != expected.layout:
        yield structural(path, f"has the layout {actual.layout}, expected {expected.layout}")
    if rule.check_stride and is_dense(actual) and is_dense(expected) and actual.stride() != expected.stride():
        yield structural(path, f"has the strides {list(actual.stride())}, expected {list(expected.stride())}")


def _compare(
    path: str, actual: Leaf, expected: Leaf, given: tuple[float, float] | None, rule: Closeness
) -> Difference | None:
    if not isinstance(actual, Tensor) or not isinstance(expected, Tensor) or actual.shape != expected.shape:
        found = leaf_difference(path, actual, expected, None, "user")
        return found if found.failed else None
    if actual.dtype != expected.dtype and rule.check_dtype:
        return structural(path, f"is {dtype_name(actual)}, expected {dtype_name(expected)}")
    rtol, atol = given or map(max, *(_DEFAULTS.get(each.dtype, (0.0, 0.0)) for each in (actual, expected)))
    if actual.dtype != expected.dtype:
        actual, expected = comparable(actual), comparable(expected)
        common = torch.promote_types(actual.dtype, expected.dtype)
        actual, expected = actual.to(common), expected.to(common)
    if actual.device != expected.device:
        device = expected.device if actual.device.type == "cpu" else actual.device
        actual, expected = actual.to(device), expected.to(device)
    if all_close(actual, expected, rtol, atol, equal_nan=rule.equal_nan):
        return None
    return leaf_difference(
        path, actual, expected, Bound(rtol, atol), "user" if given else "default", equal_nan=rule.equal_nan
    )
