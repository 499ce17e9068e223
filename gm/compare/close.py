"""Two live values against each other, by the rule of `torch.testing.assert_close`."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gm.compare.comparators.base import absent_fields, leaf_difference, structural
from gm.compare.kernel import all_close
from gm.errors import UsageError
from gm.result import Difference
from gm.schema import Bound
from gm.tensors.kinds import dtype_name
from gm.tensors.tree import ROOT, Leaf, flatten, itemised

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


def not_close(
    actual: object, expected: object, rtol: float | None, atol: float | None, equal_nan: bool
) -> list[Difference]:
    if (rtol is None) != (atol is None) or not all(0 <= (number or 0) <= math.inf for number in (rtol, atol)):
        raise UsageError(f"Give both rtol and atol, from 0 up, or neither. They are {rtol} and {atol}.")
    given = None if rtol is None or atol is None else (rtol, atol)
    now, before = (itemised(tree, tree.leaves).leaves for tree in map(flatten, (actual, expected)))
    if now.keys() != before.keys():
        return absent_fields(ROOT, now, before)
    return [found for path, leaf in before.items() if (found := _compare(path, now[path], leaf, given, equal_nan))]


def _compare(
    path: str, actual: Leaf, expected: Leaf, given: tuple[float, float] | None, equal_nan: bool
) -> Difference | None:
    if not isinstance(actual, Tensor) or not isinstance(expected, Tensor) or actual.shape != expected.shape:
        found = leaf_difference(path, actual, expected, None, "user")
        return found if found.failed else None
    if actual.dtype != expected.dtype:
        return structural(path, f"is {dtype_name(actual)}, expected {dtype_name(expected)}")
    if actual.device != expected.device:
        device = expected.device if actual.device.type == "cpu" else actual.device
        actual, expected = actual.to(device), expected.to(device)
    rtol, atol = given or _DEFAULTS.get(expected.dtype, (0.0, 0.0))
    if all_close(actual, expected, rtol, atol, equal_nan=equal_nan):
        return None
    return leaf_difference(
        path, actual, expected, Bound(rtol, atol), "user" if given else "default", equal_nan=equal_nan
    )
