"""How far a tensor is from its float64 twin, computed on the tensor's device without waiting for it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from gm.compare.kernel import clipped
from gm.schema import RelativeError
from gm.tensors.blocks import blocks
from gm.tensors.kinds import float64_device, has_memory, is_float8, is_inexact, underflow_of, widened
from gm.tensors.masks import MASK, mask_levels

FEW = 16  # elements: the error of fewer is luck
_SAMPLED = 4_096  # elements, for a median within 3%
_FAINT = 1e-3  # of the RMS: smaller elements, as in the tail of a GELU, need not be exact relative to themselves
_LARGEST = 1e150  # for an error that is not finite: its square still fits float64
_SMALL = 1 << 15  # elements: up to here an operator's call costs more than its arithmetic
_PIECE, _GPU_PIECE = 1 << 19, 1 << 25  # elements at a time: 4 MB in float64, and 256 MB where launches cost more

_Part = tuple[Tensor, Tensor, Tensor | int]


def is_judged(value: object) -> bool:
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and isinstance(value, Tensor) and has_memory(value)
    return isinstance(value, Tensor) and is_plain and is_inexact(value) and not is_float8(value) and value.numel() > 0


def error_of(result: Tensor, exact: Tensor, *, terms: Tensor | None = None, counted: Tensor | None = None) -> Tensor:
    """The two numbers of a `RelativeError`. `terms` is the size that each element would have had nothing cancelled."""
    result, exact = _real(result), _real(exact)
    terms, counted = (None if t is None else _real(t).expand(exact.shape)[None] for t in (terms, counted))
    return _errors_of(result[None], exact[None], terms, counted)[0]


class Errors:
    """`error_of` for many tensors. Small ones are measured together, which takes 40 operators at any size."""

    def __init__(self) -> None:
        self._found: list[tuple[Sequence[int], Tensor]] = []
        self._waiting: dict[Hashable, list[tuple[int, Tensor, Tensor]]] = {}
        self._count = self._held = 0

    def add(self, result: Tensor, exact: Tensor) -> int:
        """Returns the number of its error. `result` must not change afterwards."""
        number, self._count = self._count, self._count + 1
        if exact.numel() > _SMALL:
            self._found.append(([number], error_of(result, exact)[None]))
            return number
        kind = exact.shape, exact.dtype, exact.device, result.dtype
        self._waiting.setdefault(kind, []).append((number, result, exact.clone()))
        self._held += exact.numel()
        if self._held > _PIECE:
            self._measure()
        return number

    def fetch(self) -> list[RelativeError]:
        self._measure()
        numbers = (number for own, _ in self._found for number in own)
        found = dict(zip(numbers, fetched([rows for _, rows in self._found]), strict=True))
        return [found[number] for number in range(self._count)]

    def _measure(self) -> None:
        for numbers, results, exact in (zip(*each, strict=True) for each in self._waiting.values()):
            self._found.append(
                (numbers, _errors_of(_real(torch.stack(results)), _real(torch.stack(exact)), None, None))
            )
        self._waiting, self._held = {}, 0


def _errors_of(result: Tensor, exact: Tensor, terms: Tensor | None, counted: Tensor | None) -> Tensor:
    """Of each tensor along the first axis."""
    rows, shape = len(exact), exact.shape[1:]
    step = 1 if shape.numel() <= _SAMPLED else _prime_from(shape.numel() // _SAMPLED)

    largest_held = torch.finfo(result.dtype).max
    if exact.device.type != "cpu" or not MASK < exact.amin() <= exact.amax() < largest_held:
        lowest = mask_levels(exact).clamp_(min=-largest_held).view(rows, *[1] * len(shape))
    else:
        lowest = None

    def parts() -> Iterator[_Part]:
        for at in ((slice(None), *block) for block in blocks(shape, _piece(exact))):
            wide, inside = widened(exact[at]), None if counted is None else counted[at]
            if lowest is not None:
                in_range = (wide > lowest).logical_and_(wide < largest_held)
                inside = in_range if inside is None else in_range.logical_and_(inside)
            yield _error_and_size(result[at], wide, None if terms is None else terms[at], inside)

    whole = list(parts()) if shape.numel() <= _piece(exact) else []  # one block is computed once for both loops
    # Results that outlived their block would fragment the heap, so all go into tensors that are made beforehand.
    (norm, spread, count), sample = _zeros(exact, 3, rows, 1), _zeros(exact, 2, rows, -(-shape.numel() // step))
    start = 0
    for error, size, inside in whole or parts():
        spread.hypot_(torch.linalg.vector_norm(error, dim=1, keepdim=True))
        norm.hypot_(torch.linalg.vector_norm(size, dim=1, keepdim=True))
        count.add_(inside)
        own = torch.stack([each[:, -start % step :: step] for each in (error, size)])
        sample.narrow(2, -(-start // step), own.shape[2]).copy_(own)
        start += error.shape[1]
    norm = norm.clamp(min=torch.finfo(result.dtype).tiny)
    rms = norm / count.clamp(min=1).sqrt()
    spread = torch.maximum(spread / norm, _median_error(sample[0], sample[1], rms))
    worst = (error.div_(size.add_(rms)).amax(1, keepdim=True) for error, size, _ in whole or parts())
    return torch.cat([spread, functools.reduce(torch.maximum, worst)], 1)


def _error_and_size(result: Tensor, exact: Tensor, terms: Tensor | None, counted: Tensor | None) -> _Part:
    """Flat rows. Both are 0 for the elements that do not count, and the last is the number of the others."""
    rows = len(exact)
    error = widened(result).sub(exact).abs_().sub_(underflow_of(result.dtype)).clamp_(0, _LARGEST).nan_to_num_(_LARGEST)
    size = exact.abs() if terms is None else torch.maximum(exact.abs(), widened(terms).abs().nan_to_num_(0, 0))
    count: Tensor | int = exact[0].numel()
    if counted is not None:
        outside = counted.logical_not()
        error, size = error.masked_fill_(outside, 0), size.masked_fill_(outside, 0)
        count = count - outside.reshape(rows, -1).count_nonzero(1)[:, None]
    return error.reshape(rows, -1), size.reshape(rows, -1), count


def _median_error(error: Tensor, size: Tensor, rms: Tensor) -> Tensor:
    """The typical element's relative error. It equals the RMS error for even noise, and no huge channel hides it."""
    shares = (error / (size + _FAINT * rms)).masked_fill_(size == 0, math.nan)
    return shares.nanmedian(1, keepdim=True).values.nan_to_num_(0.0)


@functools.cache
def _prime_from(least: int) -> int:
    """A step that does not keep to a few of a tensor's channels. Their counts have only small factors."""
    return next(n for n in itertools.count(max(least, 11)) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def error_at_most(result: Tensor, exact: Tensor) -> Tensor:
    """A cheaper `error_of`, which counts masks and sets the worst element against the RMS. Infinity makes it NaN."""
    result, exact = _real(result), _real(exact)
    size, spread, worst = _zeros(exact, 3)
    for block in blocks(exact.shape, _piece(exact)):
        wide = widened(exact[block])
        error = widened(result[block]).sub(wide)
        size.hypot_(_norm(wide))
        spread.hypot_(_norm(error))
        torch.maximum(worst, error.abs_().max(), out=worst)
    return torch.stack([spread, worst * exact.numel() ** 0.5]) / size.clamp(min=torch.finfo(result.dtype).tiny)


def is_each_within(result: Tensor, exact: Tensor, share: float) -> bool:
    """Whether no element is further off, as when each was rounded once. Neither number of the error is larger then."""
    if exact.numel() > _piece(exact):
        return False
    result, exact = _real(result), widened(_real(exact))
    size = exact.abs().add_(_norm(exact), alpha=_FAINT / exact.numel() ** 0.5)
    return bool((widened(result).sub(exact).abs_().div_(size).max() <= share) & (exact.min() > MASK))


def fetched(errors: Sequence[Tensor]) -> list[RelativeError]:
    """Errors, or rows of them, as numbers."""
    rows = torch.cat([each.to(errors[0].device).view(-1, 2) for each in errors]).tolist() if errors else []
    return [RelativeError(clipped(rms), clipped(worst)) for rms, worst in rows]


def largest(errors: Iterable[RelativeError]) -> RelativeError:
    errors = list(errors)
    return RelativeError(max(error.rms for error in errors), max(error.worst for error in errors))


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _piece(tensor: Tensor) -> int:
    return _PIECE if tensor.device.type == "cpu" else _GPU_PIECE


def _norm(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor)


def _zeros(beside: Tensor, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float64, device=float64_device(beside.device))
