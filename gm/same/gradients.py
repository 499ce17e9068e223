"""Which gradient of one side is which of the other, where parameters are renamed, fused, split, tied or permuted.

The weights say which element is which. Gradients only choose among equal weights, such as biases of zero.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from gm.compare.alignment import paired
from gm.compare.comparators.base import tensors_of
from gm.compare.outputs import Output, Outputs
from gm.compare.slices import largest_below
from gm.judge.steps import ZERO_GRADIENT
from gm.tensors.blocks import some_of
from gm.tensors.kinds import SIXTEEN_BITS

_SAME = 1e-4  # of their size: references are nearer than this, and the gradients of two biases in a row are not

_Weights = dict[str, Tensor]  # by the path of the gradient


class _Match(NamedTuple):
    """Equal weights. Each side's gradients add up, as those of a tied weight do."""

    own: list[str]
    theirs: list[str]
    is_transposed: bool


class Pairing:
    """Lays the gradients of the other side out as this side has them."""

    def __init__(self, own: Outputs, other: Outputs) -> None:
        self._own = own
        weights = _weights_of(own), _weights_of(other)
        dtypes = {each.dtype for side in weights for each in side.values()}
        short = [dtype for dtype in (*reversed(SIXTEEN_BITS), torch.float32) if dtype in dtypes]
        mine, theirs = (
            {p: w.to(short[0]) if short and not w.is_complex() else w for p, w in s.items()} for s in weights
        )
        self._matches: list[_Match] = []
        for is_transposed in (False, True):
            self._match_whole(mine, theirs, other, is_transposed)
        self._pool: tuple[list[str], list[str], Tensor] | None = None
        even = {each.numel() for each in theirs.values() if _is_even(each)}
        # Whole gradients that agree only once they are sorted, with nothing in the weights to justify that.
        self.reordered = _not_zero(
            own, (path for path, each in mine.items() if _is_even(each) and each.numel() in even)
        )
        self._match_elements(mine, theirs, other)
        self.only_own, self.only_theirs = _not_zero(own, mine), _not_zero(other, theirs)
        self._left_out = set(mine) | {path for match in self._matches for path in match.own[1:]}

    @property
    def is_by_value(self) -> bool:
        """Whether some elements are paired by the order of their gradients, which holds for these results alone."""
        return self._pool is not None

    def own(self, outputs: Outputs) -> Outputs:
        """This side's, without the gradients that have no counterpart."""
        by_path = {each.path: each for each in outputs if each.path not in self._left_out}
        for first, *tied in (match.own for match in self._matches if len(match.own) > 1):
            if all(path in outputs.by_path for path in (first, *tied)):
                by_path[first] = _with(by_path[first], _sum(outputs, [first, *tied]))
        return Outputs(outputs.layout, by_path)

    def theirs(self, outputs: Outputs) -> Outputs:
        """The other side's, under the paths of `own`."""
        found: dict[str, Tensor] = {}
        for match in self._matches:
            if all(path in outputs.by_path for path in match.theirs):
                total = _sum(outputs, match.theirs)
                found[match.own[0]] = total.t() if match.is_transposed else total
        if self._pool and all(path in outputs.by_path for path in self._pool[1]):
            mine, theirs, places = self._pool
            counts = [_values(self._own, path).numel() for path in mine]
            found |= zip(mine, _joined(_values(outputs, path) for path in theirs)[places].split(counts), strict=True)
        by_path = {each.path: each for each in outputs if not _is_paired(each)}
        for path, values in found.items():
            by_path[path] = _with(self._own.by_path[path], values.reshape(_values(self._own, path).shape))
        return Outputs(outputs.layout, by_path)

    def _match_whole(self, mine: _Weights, theirs: _Weights, other: Outputs, is_transposed: bool) -> None:
        """What is matched is taken out of `mine` and `theirs`."""
        groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        laid = {p: w.t() if is_transposed else w for p, w in theirs.items() if w.ndim == 2 or not is_transposed}
        for place, weights in enumerate((mine, laid)):
            for path, weight in weights.items():
                groups[(weight.numel(), *some_of(weight).tolist())][place].append(path)

        def are_equal(own: str, their: str) -> bool:
            return torch.equal(mine[own].reshape(-1), laid[their].reshape(-1).to(mine[own].device))

        found = []
        for own, their in (group for group in groups.values() if all(group)):
            if not _is_even(mine[own[0]]) and min(len(own), len(their)) == 1:
                if all(are_equal(first, second) for first in own for second in their):
                    found.append(_Match(own, their, is_transposed))
            else:
                turned = (path for path in their if not is_transposed or laid[path].shape != theirs[path].shape)
                then = {path: _values(other, path).t() if is_transposed else _values(other, path) for path in turned}
                pairs = {p: p for p in own if p in then and mine[p].shape == laid[p].shape and are_equal(p, p)}
                now = {path: _values(self._own, path) for path in own if path not in pairs}
                pairs |= paired(now, {path: each for path, each in then.items() if path not in pairs}, _SAME, are_equal)
                found += [_Match([new], [old], is_transposed) for old, new in pairs.items()]
        for match in found:
            for side, paths in ((mine, match.own), (theirs, match.theirs)):
                for path in paths:
                    del side[path]
        self._matches += found

    def _match_elements(self, mine: _Weights, theirs: _Weights, other: Outputs) -> None:
        """The rest, by sorting their elements."""
        if not mine or not theirs or any(each.is_complex() for each in (*mine.values(), *theirs.values())):
            return
        own, their = list(mine), list(theirs)
        if _count(mine, own) != _count(theirs, their):
            own, their = _among(mine, theirs), _among(theirs, mine)
        if not own or _count(mine, own) != _count(theirs, their):
            return
        (keys, order), (their_keys, their_order) = _sorted(mine, self._own, own), _sorted(theirs, other, their)
        if torch.equal(keys, their_keys):
            self._pool = own, their, torch.empty_like(order).index_copy_(0, order, their_order)
            for side, paths in ((mine, own), (theirs, their)):
                for path in paths:
                    del side[path]


def largest_gradient(outputs: Outputs) -> float:
    gradients = (
        each for output in outputs if output.site.role == "gradient" for each in tensors_of(output.fields).values()
    )
    return max((largest_below(each, torch.inf) for each in gradients), default=0.0)


def _not_zero(outputs: Outputs, paths: Iterable[str]) -> list[Output]:
    found = [outputs.by_path[path] for path in paths]
    least = ZERO_GRADIENT * largest_gradient(outputs) if found else 0.0
    return [each for each in found if not bool((_values(outputs, each.path).abs() <= least).all())]


def _is_even(weight: Tensor) -> bool:
    """As zeros, ones and an identity matrix are."""
    return len(some_of(weight).cpu().real.double().unique()) < min(3, weight.numel() + 1)


def _is_paired(output: Output) -> bool:
    return output.weight is not None and "" in output.fields


def _weights_of(outputs: Outputs) -> _Weights:
    own = ((each.path, each.weight.tensor) for each in outputs if each.weight and _is_paired(each))
    return {path: tensor.detach() for path, tensor in own if tensor is not None}


def _values(outputs: Outputs, path: str) -> Tensor:
    return tensors_of(outputs.by_path[path].fields)[""]


def _with(output: Output, values: Tensor) -> Output:
    return dataclasses.replace(output, fields={"": values})


def _sum(outputs: Outputs, paths: list[str]) -> Tensor:
    first = _values(outputs, paths[0])
    return sum((_values(outputs, path).reshape(first.shape) for path in paths[1:]), first)


def _joined(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([each.reshape(-1).cpu() for each in tensors])


def _count(weights: Mapping[str, Tensor], paths: list[str]) -> int:
    return sum(weights[path].numel() for path in paths)


def _among(weights: _Weights, others: _Weights) -> list[str]:
    held = _joined(others.values()).double().unique()
    return [path for path, each in weights.items() if torch.isin(some_of(each).cpu().double(), held).all()]


def _sorted(weights: _Weights, outputs: Outputs, paths: list[str]) -> tuple[Tensor, Tensor]:
    """The weights' elements in order, and where each is. Equal ones are in the order of their gradients."""
    by_gradient = _joined(_values(outputs, path) for path in paths).double().sort().indices
    keys, order = _joined(weights[path] for path in paths).double()[by_gradient].sort(stable=True)
    return keys, by_gradient[order]
