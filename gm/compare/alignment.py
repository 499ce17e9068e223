"""Which tensor of one result is which of another: by name, and then by value. Renaming and fusing do not matter."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from gm.tensors.fingerprint import fingerprint
from gm.tensors.kinds import comparable

NEAR = 0.5  # of their size: unrelated tensors are 1.4 apart, and rounding to 16 bits keeps them within 0.1
_SALTS = 4  # fingerprints of four projections each: unrelated tensors then come that near once in a million
_SAMPLED = 16  # elements: up to so many, a tensor stands for itself

_Name = TypeVar("_Name", bound=Hashable)


class Part(NamedTuple):
    """What stands now for a tensor of before."""

    names: tuple[str, ...]  # of the tensors that it is made of
    value: Tensor


def paired(now: Mapping[_Name, Tensor], then: Mapping[_Name, Tensor], within: float = NEAR) -> dict[_Name, _Name]:
    """For each of `then`, the name of the nearest of as many elements, if that is `within` this share of its size."""
    mine, theirs = ({name: (t.numel(), _sample(t)) for name, t in side.items()} for side in (now, then))
    found = {
        name: name
        for name, (count, sample) in theirs.items()
        if name in mine and mine[name][0] == count and apart(mine[name][1], sample) <= within
    }
    for size in {count for name, (count, _) in theirs.items() if name not in found}:
        rows = [name for name, (count, _) in theirs.items() if count == size and name not in found]
        columns = [name for name, (count, _) in mine.items() if count == size and found.get(name) != name]
        if not columns:
            continue
        before, after = (torch.stack([side[n][1] for n in names]) for side, names in ((theirs, rows), (mine, columns)))
        gaps = torch.cdist(before, after, compute_mode="donot_use_mm_for_euclid_dist")
        shares = (gaps / torch.maximum(before.norm(dim=1)[:, None], after.norm(dim=1))).nan_to_num_(0.0)
        near, used = (shares <= within).nonzero(), set[int]()
        for row, column in near[shares[near[:, 0], near[:, 1]].sort(stable=True).indices].tolist():
            if rows[row] not in found and column not in used:
                used.add(column)
                found[rows[row]] = columns[column]
    return found


def apart(first: Tensor, second: Tensor) -> float:
    """The distance of two vectors, as a share of the longer."""
    gap = float((first.double() - second.double()).norm())
    return gap and gap / float(max(first.double().norm(), second.double().norm()))


def rearranged(now: Mapping[str, Tensor], then: Mapping[str, Tensor]) -> dict[str, Part]:
    """For each of `then`, what it has become: a tensor that may be renamed or transposed, a slice of one, or several.

    Each element of `now` is used at most once, and a tensor wholly or not at all. So what is left over on either side
    is really new or gone, and a wrong guess shows as a difference of values.
    """
    found: dict[str, Part] = {}
    left, wanted = dict(now), dict(then)

    def take(parts: Mapping[str, Part]) -> None:
        found.update(parts)
        for name, part in parts.items():
            del wanted[name]
            for each in part.names:
                left.pop(each, None)

    take({old: Part((new,), left[new].reshape(wanted[old].shape)) for old, new in paired(left, wanted).items()})
    turned = {name: tensor.T for name, tensor in left.items() if tensor.ndim == 2}
    take({old: Part((new,), turned[new].reshape(wanted[old].shape)) for old, new in paired(turned, wanted).items()})
    samples = functools.cache(lambda name, is_old: _sample((then if is_old else now)[name]))
    for name, whole in list(left.items()):
        if tiles := _tiles(whole, wanted, lambda old: samples(old, True)):
            take({old: Part((name,), piece) for old, piece in tiles[1].items()})
    for name, whole in list(wanted.items()):
        if tiles := _tiles(whole, left, lambda new: samples(new, False)):
            take({name: Part(tuple(tiles[1]), torch.cat([left[each] for each in tiles[1]], tiles[0]))})
    for old, new in paired(left, wanted, math.inf).items():  # faulty, or zero but for rounding
        if left[new].shape == wanted[old].shape:
            take({old: Part((new,), left[new])})
    return found


def _tiles(
    whole: Tensor, pieces: Mapping[str, Tensor], sample_of: Callable[[str], Tensor]
) -> tuple[int, dict[str, Tensor]] | None:
    """An axis along which several of the pieces make up about the whole, and the slice that each stands for."""
    for axis, extent in enumerate(whole.shape):
        fitting = (n for n, t in pieces.items() if t.ndim == whole.ndim and _beside(t, axis) == _beside(whole, axis))
        lengths = {name: pieces[name].shape[axis] for name in fitting}
        start, slices, gap, size = 0, dict[str, Tensor](), 0.0, 0.0
        while options := {
            n: length for n, length in lengths.items() if n not in slices and 0 < length <= extent - start
        }:
            own = {length: _sample(whole.narrow(axis, start, length)) for length in set(options.values())}
            gaps = {name: _rms(own[length] - sample_of(name)) for name, length in options.items()}
            name = min(gaps, key=gaps.__getitem__)
            slices[name] = whole.narrow(axis, start, lengths[name])
            start, gap, size = start + lengths[name], max(gap, gaps[name]), max(size, _rms(sample_of(name)))
        if start == extent and len(slices) > 1 and gap <= NEAR * size:
            return axis, slices
    return None


def _beside(tensor: Tensor, axis: int) -> tuple[int, ...]:
    return (*tensor.shape[:axis], *tensor.shape[axis + 1 :])


def _rms(sample: Tensor) -> float:
    return float(sample.square().mean().sqrt())


def _sample(tensor: Tensor) -> Tensor:
    """A few elements would all be zero in the gradient of an embedding, so a large tensor gives its fingerprint."""
    if tensor.numel() > _SAMPLED or tensor.is_complex():
        return torch.cat([fingerprint(tensor, salt)[1:] for salt in range(_SALTS)]) / tensor.numel() ** 0.5
    return comparable(tensor).reshape(-1).double().nan_to_num(0, 0, 0)
