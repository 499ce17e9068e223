"""The gradients of parameters that were renamed, transposed, fused or split, laid out as a golden has them.

The weights say how they may have been rearranged, so no wrong gradient can pass as a rearranged one. The gradients only
choose among equal weights, such as biases of zero.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gm.compare.alignment import NEAR, apart, paired, sample_of
from gm.tensors.fingerprint import fingerprint

_SAME = 1e-3  # of a weight's norm: five times what rounding it to 16 bits on another CPU moves it by

Print = tuple[float, ...]  # a fingerprint


class Cut(NamedTuple):
    """A slice along an axis, from each of its `groups` equal parts, as one projection is of each head."""

    axis: int
    groups: int
    start: int
    length: int

    def of(self, whole: Tensor) -> Tensor:
        parts = whole.unflatten(self.axis, (self.groups, -1)).narrow(self.axis + 1, self.start, self.length)
        return parts.flatten(self.axis, self.axis + 1)


class Weight:
    """The parameter that a gradient is of. A stored one has only its fingerprint."""

    def __init__(self, tensor: Tensor | None, known: Print = ()) -> None:
        self.tensor = tensor
        self._prints: dict[Cut | bool, Print] = {} if tensor is not None else {False: known}

    def print_of(self, layout: Cut | bool = False) -> Print:
        """Of a slice of it, or of the whole, which is transposed for True. Empty if that is not known."""
        if layout not in self._prints and self.tensor is not None:
            self._prints[layout] = tuple(fingerprint(_laid_out(self.tensor.detach(), layout)).tolist())
        return self._prints.get(layout, ())


class Gradient(NamedTuple):
    values: Tensor
    weight: Weight


class Part(NamedTuple):
    """What stands now for a gradient of before."""

    names: tuple[str, ...]  # of the gradients that it is made of
    values: Tensor


def is_same(first: Print, second: Print) -> bool:
    return bool(first and second) and math.dist(first, second) <= _SAME * max(first[0], second[0]) * len(first) ** 0.5


def is_transposed(now: Weight, then: Print) -> bool:
    is_matrix = now.tensor is not None and now.tensor.ndim > 1
    return is_matrix and not is_same(now.print_of(), then) and is_same(now.print_of(True), then)


def rearranged(now: Mapping[str, Gradient], then: Mapping[str, Gradient], *, is_whole: bool = True) -> dict[str, Part]:
    """For each of `then`, what it has become. Without `is_whole` the values are sketches, which can only be renamed.

    Each element of `now` is used at most once, and a gradient wholly or not at all. So what is left over on either side
    is really new or gone.
    """
    found: dict[str, Part] = {}
    left, wanted = dict(now), dict(then)

    def take(parts: Mapping[str, Part]) -> None:
        found.update(parts)
        for old, part in parts.items():
            del wanted[old]
            for name in part.names:
                left.pop(name, None)

    def pair(within: float) -> None:
        for is_turned in (False, True)[: 1 + is_whole]:
            given = ((name, each.values) for name, each in left.items() if each.values.ndim > 1 or not is_turned)
            own = {name: _laid_out(values, is_turned) for name, values in given}

            def may_be(new: str, old: str, is_turned: bool = is_turned) -> bool:
                return is_same(left[new].weight.print_of(is_turned), wanted[old].weight.print_of())

            pairs = paired(own, {name: each.values for name, each in wanted.items()}, within, may_be).items()
            take({old: Part((new,), own[new].reshape(wanted[old].values.shape)) for old, new in pairs})

    pair(NEAR)
    for name, whole in list(left.items()) if is_whole else ():
        cuts = min(_tilings(whole, wanted), key=lambda each: _distance(whole, wanted, each), default={})
        take({old: Part((name,), cut.of(whole.values)) for old, cut in cuts.items()})
    for name, whole in list(wanted.items()) if is_whole else ():
        joins = (cuts for cuts in _tilings(whole, left) if _joins_to(whole, left, cuts))
        if cuts := min(joins, key=lambda each: _distance(whole, left, each), default={}):
            take({name: Part(tuple(cuts), _joined([left[each].values for each in cuts], cuts))})
    pair(math.inf)  # faulty, or zero but for rounding
    return found


def _tilings(whole: Gradient, pieces: Mapping[str, Gradient]) -> Iterator[dict[str, Cut]]:
    """The ways in which several of the pieces make up the whole. Its weight rules out others, if it is at hand."""
    shape, norm = whole.values.shape, whole.weight.print_of()[:1]
    sample = functools.cache(lambda name: sample_of(pieces[name].values))
    for axis, extent in enumerate(shape):
        fitting = {
            name: each.values.shape[axis]
            for name, each in pieces.items()
            if each.values.ndim == len(shape) and _beside(each.values.shape, axis) == _beside(shape, axis)
            if 0 < each.values.shape[axis] < extent
            and each.weight.print_of()[:1] <= tuple(n * (1 + _SAME) for n in norm)
        }
        for groups in (count for count in range(1, extent // 2 + 1) if len(fitting) > 1 and not extent % count):
            start, cuts = 0, dict[str, Cut]()
            while start < extent // groups:
                own = {n: Cut(axis, groups, start, size // groups) for n, size in fitting.items() if not size % groups}
                options = {
                    name: cut
                    for name, cut in own.items()
                    if name not in cuts and start + cut.length <= extent // groups
                    if whole.weight.tensor is None
                    or is_same(whole.weight.print_of(cut), pieces[name].weight.print_of())
                }
                if not options:
                    break
                samples = {cut: sample_of(cut.of(whole.values)) for cut in set(options.values())}
                name = min(options, key=lambda each: float((samples[options[each]] - sample(each)).norm()))
                cuts[name], start = options[name], start + options[name].length
            else:
                yield cuts
                if _distance(whole, pieces, cuts) <= _SAME:
                    return


def _distance(whole: Gradient, pieces: Mapping[str, Gradient], cuts: Mapping[str, Cut]) -> float:
    return apart(sample_of(_joined([pieces[name].values for name in cuts], cuts)), sample_of(whole.values))


def _joins_to(whole: Gradient, pieces: Mapping[str, Gradient], cuts: Mapping[str, Cut]) -> bool:
    tensors = [tensor.detach() for name in cuts if (tensor := pieces[name].weight.tensor) is not None]
    return len(tensors) == len(cuts) and is_same(Weight(_joined(tensors, cuts)).print_of(), whole.weight.print_of())


def _joined(tensors: Sequence[Tensor], cuts: Mapping[str, Cut]) -> Tensor:
    axis, groups, *_ = next(iter(cuts.values()))
    return torch.cat([each.unflatten(axis, (groups, -1)) for each in tensors], axis + 1).flatten(axis, axis + 1)


def _laid_out(tensor: Tensor, layout: Cut | bool) -> Tensor:
    return layout.of(tensor) if isinstance(layout, Cut) else tensor.transpose(0, 1) if layout else tensor


def _beside(shape: torch.Size, axis: int) -> tuple[int, ...]:
    return (*shape[:axis], *shape[axis + 1 :])
