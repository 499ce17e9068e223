"""Tensors with positions that mean nothing, such as the padding of a batch."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gm.compare.bounds import Calibration
from gm.compare.comparators.base import Comparator, Fields, Sample, field_path, leaf_difference, tensors_of
from gm.compare.comparators.elementwise import Elementwise
from gm.errors import UsageError
from gm.names import suggestion
from gm.result import Difference
from gm.schema import Bound, ComparatorSpec, Limit, Node
from gm.tensors.blocks import set_aside
from gm.tensors.kinds import comparable, is_dense, is_inexact
from gm.tensors.tree import Tree

_NAMES_SHOWN = 12  # as many as fit on a line or two


class Masked(Elementwise):
    """Compare element by element, without the positions that the input `by` marks with 0.

    `by` is an input's keyword, position or path, or else a path of the result. The mask covers a tensor's leading
    dimensions, as `[batch, token]` does those of logits. Tensors that it does not fit are compared whole.
    """

    kind = "masked"

    def __init__(self, by: str | int) -> None:
        if isinstance(by, bool) or not isinstance(by, (str, int)):
            raise UsageError(
                f'gm.Masked takes the name or the position of an input, such as by="attention_mask", and not a '
                f"{type(by).__name__}."
            )
        self.by = re.sub(r"\[(\d+)\]", r".\1", str(by)).lstrip(".")
        self._mask: Tensor | None = None
        self._in_result = False
        self._restored = False

    @classmethod
    def restored(cls, options: Mapping[str, Any]) -> Comparator:
        """The golden holds the mask, so a result that comes without inputs can be checked."""
        comparator = cls(**options)
        comparator._restored = True
        return comparator

    @property
    def spec(self) -> ComparatorSpec:
        return ComparatorSpec(self.kind, {"by": self.by})

    @property
    def suits(self) -> str:
        if self._mask is None:
            return ""
        return f"{self._call} takes tensors whose shape starts with that of the mask, {list(self._mask.shape)}."

    def given(self, tree: Tree, inputs: Mapping[str, Tensor] | None) -> Comparator:
        if self._restored:
            return self
        inputs, leaves = inputs or {}, tensors_of(tree.leaves)
        name = next((name for name in (self.by, self.by.removeprefix("input.")) if name in inputs), None)
        if name is None and (self.by not in leaves or (inputs and self.by.isdecimal())):
            raise UsageError(self._not_found(inputs, leaves))
        bound = copy.copy(self)
        bound._mask, bound._in_result = self._as_mask(leaves[self.by] if name is None else inputs[name]), name is None
        return bound

    def takes(self, node: Node, tree: Tree) -> bool:
        leaf = tree.leaves.get(node.path)
        if self._mask is None:
            return isinstance(leaf, Tensor)
        return fits(self._mask, leaf) and not (self._in_result and node.path == self.by)

    def keep(self, fields: Fields) -> Fields:
        return fields if self._mask is None else fields | {"mask": self._mask}

    def bounds(self, expected: Fields, samples: Sequence[Sample], calibration: Calibration) -> dict[str, Bound]:
        """A bound takes no notice of elements that are NaN."""
        return Elementwise().bounds(_hidden(expected, expected, math.nan), samples, calibration)

    def differences(self, path: str, actual: Fields, expected: Fields, limit: Limit) -> list[Difference]:
        found = Elementwise().differences(path, _hidden(actual, expected), _hidden(expected, expected), limit)
        mask = _mask_difference(path, actual, expected)
        return [mask, *found] if mask.failed else found

    def agrees(self, actual: Fields, expected: Fields, limit: Limit) -> bool:
        same_mask = not _mask_difference("", actual, expected).failed
        return same_mask and Elementwise().agrees(_hidden(actual, expected), _hidden(expected, expected), limit)

    def sees(self, expected: Fields, limit: Limit, *, ignore_faint: bool) -> float:
        return super().sees(_hidden(expected, expected), limit, ignore_faint=ignore_faint)

    def lined_up(self, actual: Fields, expected: Fields) -> Fields:
        now, before = actual[""], tensors_of(expected)[""]
        if not isinstance(now, Tensor) or now.shape != before.shape:
            return {}
        return {
            "": set_aside(torch.where(_spread(tensors_of(expected)["mask"], now), comparable(now), comparable(before)))
        }

    def is_finite(self, fields: Fields) -> bool:
        return super().is_finite(_hidden(fields, fields))

    @property
    def _call(self) -> str:
        return f"gm.Masked(by={self.by!r})"

    def _as_mask(self, tensor: Tensor) -> Tensor:
        values = comparable(tensor.detach().cpu().as_subclass(Tensor)) if is_dense(tensor) else None
        if values is None or values.ndim == 0 or values.is_complex() or not bool((values >= 0).all()):
            raise UsageError(
                f"{self._call} needs a tensor with 0 at the positions to leave out, and 1 at the others. An additive "
                "mask, with 0 at those to keep, will not do."
            )
        if not values.any():
            raise UsageError(f"{self._call} marks every position with 0, so nothing would be checked.")
        return (values != 0).contiguous()

    def _not_found(self, inputs: Mapping[str, Tensor], leaves: Mapping[str, Tensor]) -> str:
        names = list(inputs or leaves)
        listed = ", ".join(names[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)
        if inputs:
            return f"{self._call} names no tensor among the inputs.{suggestion(self.by, names)} They are: {listed}."
        return (
            f"{self._call} names no tensor of the result, and gm sees no inputs here.{suggestion(self.by, names)} Put "
            f"the mask into the result, which holds: {listed}."
        )


def fits(mask: Tensor, leaf: object) -> bool:
    """Whether a mask covers the leading dimensions. After the first, one of size 1 stands for all, as for channels."""
    if not isinstance(leaf, Tensor) or not 0 < mask.ndim <= leaf.ndim or len(mask) != len(leaf):
        return False
    return all(own in (1, extent) for own, extent in zip(mask.shape, leaf.shape, strict=False))


def is_binary(tensor: Tensor) -> bool:
    """Whether a tensor holds zeros and ones, both and nothing else."""
    if not is_dense(tensor) or tensor.is_nested or tensor.ndim == 0:
        return False
    zeros, ones = (int((comparable(tensor) == value).sum()) for value in (0, 1))
    return 0 < zeros < zeros + ones == tensor.numel()


def _hidden(fields: Fields, golden: Fields, filler: float = 0) -> Fields:
    """The tensor alone, with `filler` where the golden's mask is 0. Integers get 0."""
    tensor, mask = fields[""], golden.get("mask")
    if not isinstance(tensor, Tensor) or not isinstance(mask, Tensor) or not fits(mask, tensor):
        return {"": tensor}
    filled = comparable(tensor).masked_fill(~_spread(mask, tensor), filler if is_inexact(tensor) else 0)
    return {"": set_aside(filled.to(tensor.dtype))}


def _spread(mask: Tensor, tensor: Tensor) -> Tensor:
    return mask.bool().reshape(*mask.shape, *[1] * (tensor.ndim - mask.ndim))


def _mask_difference(path: str, actual: Fields, expected: Fields) -> Difference:
    """A mask that has changed would leave other positions unchecked."""
    stored = expected["mask"]
    return leaf_difference(field_path(path, "mask"), actual.get("mask", stored), stored, None, "measured")
