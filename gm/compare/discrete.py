"""Results that move in steps, and so stay as they are under a small fault."""

from __future__ import annotations

from torch import Tensor

from gm.compare.comparators.base import tensors_of
from gm.compare.outputs import Output, Outputs
from gm.tensors.blocks import some_of
from gm.tensors.kinds import is_float8, is_inexact

_LOOKED_AT = 64  # elements, to see whether floating-point values are whole numbers


def is_discrete(output: Output) -> bool:
    """Integers, text, float8 and whole numbers. Other comparators keep scores of their own."""
    if output.is_beside or output.comparator.kind not in ("elementwise", "unordered", "masked"):
        return False
    tensors = tensors_of(output.fields).values()
    return all(map(holds_steps, tensors)) if tensors else str(output.fields.get("")).startswith('"')


def are_all_discrete(outputs: Outputs) -> bool:
    given = [is_discrete(each) for each in outputs if not each.is_beside and each.fields != {"": "null"}]
    return bool(given) and all(given)


def holds_steps(tensor: Tensor) -> bool:
    if not is_inexact(tensor) or is_float8(tensor):
        return True
    return not tensor.is_complex() and not some_of(tensor, _LOOKED_AT).double().frac().any()
