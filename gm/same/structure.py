"""Differences that need no limit: in what the sides return, which inputs they change, and which weights they train."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from gm.compare.comparators.base import structural, tensors_of
from gm.compare.differences import at_site
from gm.compare.outputs import Output, Outputs
from gm.errors import UsageError
from gm.names import output_name
from gm.result import Difference
from gm.same.pair import Pair
from gm.same.side import Side
from gm.schema import SUFFIXES, Cause
from gm.tensors.kinds import comparable, is_inexact
from gm.tensors.tree import ROOT

_SHOWN = 6  # outputs of a side: about a line


class Unlike(NamedTuple):
    cause: Cause
    where: str
    summary: str
    differences: list[Difference]


def other_structure(pair: Pair) -> Unlike | None:
    own, theirs = (_results(side.real) for side in (pair.actual, pair.expected))
    unlike = [
        path
        for path in own | theirs
        if path not in own or path not in theirs or _kind(own[path]) != _kind(theirs[path])
    ]
    if not unlike:
        return None
    said = [
        f"`{side.name}` returns {_listed(each, unlike)}" for side, each in ((pair.actual, own), (pair.expected, theirs))
    ]
    advice = "Let both return the same nesting, names and shapes, as by wrapping one in a lambda."
    return Unlike("structure", output_name(unlike[0]), f"{said[0]}, and {said[1]}. {advice}", [])


def other_writes(pair: Pair) -> Unlike | None:
    """`expected` may return its result in its only input, as an activation that works in place does."""
    for side, other in ((pair.actual, pair.expected), (pair.expected, pair.actual)):
        for output in side.real:
            is_alone = output.site.role == "written" and output.path not in other.real.by_path
            may_return_it = side is pair.expected and len(side.runner.inputs.tensors()) == 1
            if is_alone and not (may_return_it and _is_returned(output, side.real)):
                name = output.path.removesuffix(f".{SUFFIXES['written']}")
                return Unlike(
                    "inputs", name, f"`{side.name}` changes {name} in place, and `{other.name}` does not.", []
                )
    return None


def other_weights(pair: Pair) -> Unlike | None:
    sides = (pair.expected, pair.actual, pair.pairing.only_theirs), (pair.actual, pair.expected, pair.pairing.only_own)
    for side, other, alone in (each for each in sides if each[2]):
        name, more = alone[0].site.name, f" and {len(alone) - 1} more" * (len(alone) > 1)
        summary = (
            f"`{side.name}` has a gradient for {name}{more}, and `{other.name}` has none for the same values. "
            "Look for a frozen or detached tensor. If weights were merged, give them `requires_grad_(False)`."
        )
        found = at_site(alone[0].site, [structural(alone[0].path, f"is only in `{side.name}`")])
        return Unlike("structure", name, summary, found)
    for name in (each.site.name for each in pair.pairing.reordered):
        summary = (
            f"The gradient of {name} has the values of the other side's, in another order. That weight's elements are "
            "all alike, so gm cannot tell whether it is laid out in that order too. Give it others, as gm.seeded does."
        )
        return Unlike("inconclusive", name, summary, [])
    return None


def require_values(side: Side) -> None:
    """Two results that hold nothing agree, and that shows nothing. An empty tensor at least has a shape."""
    if is_empty(side) and not any(tensors_of(output.fields) for output in side.real):
        raise UsageError(f"`{side.name}` returns nothing and changes no input, so there is nothing to compare.")
    for output in side.real:
        floats = [each for each in tensors_of(output.fields).values() if is_inexact(each) and each.numel()]
        if floats and all(comparable(each).isnan().all() for each in floats):
            raise UsageError(f"`{side.name}` gives only NaN for {output.name}, which shows nothing. Use other inputs.")


def is_empty(side: Side) -> bool:
    leaves = (leaf for output in side.real for leaf in output.fields.values())
    return all(leaf.numel() == 0 if isinstance(leaf, Tensor) else leaf in ("null", "[]", "{}") for leaf in leaves)


def _results(outputs: Outputs) -> dict[str, Output]:
    return {each.path: each for each in outputs if not each.is_beside}


def _kind(output: Output) -> str:
    leaf = output.fields.get("")
    if output.comparator.kind not in ("elementwise", "masked"):
        return output.comparator.kind
    return (
        f"a tensor of shape {list(leaf.shape)}"
        if isinstance(leaf, Tensor)
        else "None"
        if leaf == "null"
        else "a constant"
    )


def _listed(outputs: dict[str, Output], first: list[str]) -> str:
    paths = sorted(outputs, key=lambda path: path not in first)
    named = [_kind(outputs[path]) + f" as {output_name(path)}" * (path != ROOT) for path in paths[:_SHOWN]]
    return ", ".join(named) + f" and {len(paths) - _SHOWN} more" * (len(paths) > _SHOWN)


def _is_returned(written: Output, outputs: Outputs) -> bool:
    values = tensors_of(written.fields)[""]
    returned = (each for output in _results(outputs).values() for each in tensors_of(output.fields).values())
    return any(each.dtype == values.dtype and torch.equal(each.flatten(), values.flatten()) for each in returned)
