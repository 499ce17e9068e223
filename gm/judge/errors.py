"""How far a tensor is from its float64 twin, computed on the tensor's device without waiting for it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gm.compare.kernel import clipped
from gm.schema import RelativeError
from gm.tensors.batches import Batches
from gm.tensors.blocks import Block, blocks, in_blocks
from gm.tensors.kinds import WIDE, WIDER, float64_device, has_memory, underflow_of, widened
from gm.tensors.masks import MASK, mask_levels

FEW = 16  # elements: the error of fewer is luck
_SAMPLED = 4_096  # elements, for a median within 3%
_FAINT = 1e-3  # of the RMS: smaller elements, as in the tail of a GELU, need not be exact relative to themselves
_LARGEST = 1e150  # for an error that is not finite: its square still fits float64
_PIECE, _GPU_PIECE = 1 << 17, 1 << 25  # elements at a time: 1 MB in float64, and 256 MB where launches cost more

_JUDGED = WIDE.union(WIDER)


def is_judged(value: object) -> bool:
    if not isinstance(value, Tensor) or value.dtype not in _JUDGED or type(value) not in (Tensor, torch.nn.Parameter):
        return False
    return has_memory(value) and value.numel() > 0


def error_of(result: Tensor, exact: Tensor, *, terms: Tensor | None = None, counted: Tensor | None = None) -> Tensor:
    """The two numbers of a `RelativeError`. `terms` is the size that each element would have had nothing cancelled."""
    result, exact = _real(result), _real(exact)
    terms, counted = (None if t is None else _real(t).expand(exact.shape)[None] for t in (terms, counted))
    return _errors_of(result[None], exact[None], terms, counted)[0]


class Errors:
    """`error_of` for many tensors, which takes 40 operators at any size."""

    def __init__(self) -> None:
        self._batches = Batches(_of_each)

    def add(self, result: Tensor, exact: Tensor) -> int:
        """Returns the number of its error. `result` must not change afterwards."""
        return self._batches.add([exact, result])

    def fetch(self) -> list[RelativeError]:
        return fetched([self._batches.fetch()]) if self._batches else []


def _of_each(exact: Tensor, result: Tensor) -> Tensor:
    return _errors_of(_real(result), _real(exact), None, None)


def _errors_of(result: Tensor, exact: Tensor, terms: Tensor | None, counted: Tensor | None) -> Tensor:
    """Of each tensor along the first axis."""
    rows, shape, largest_held = len(exact), exact.shape[1:], torch.finfo(result.dtype).max
    step = 1 if shape.numel() <= _SAMPLED else _prime_from(shape.numel() // _SAMPLED)
    # Results that outlived their block would fragment the heap, so all go into tensors that are made beforehand.
    (norm, spread, worst, count), sample = _zeros(exact, 4, rows, 1), _zeros(exact, 2, rows, -(-shape.numel() // step))
    places = [(slice(None), *block) for block in blocks(shape, _piece(exact))]
    lowest = None
    if not exact.is_cpu or not MASK < float(exact.amin()) <= float(exact.amax()) < largest_held:
        lowest = mask_levels(exact).clamp_(min=-largest_held).view(rows, *[1] * len(shape))

    def sizes(at: Block) -> tuple[Tensor, Tensor | None]:
        """With the elements that do not count, whose size is 0."""
        wide, inside = widened(exact[at]), None if counted is None else counted[at]
        if lowest is not None:
            in_range = (wide > lowest).logical_and_(wide < largest_held)
            inside = in_range if inside is None else in_range.logical_and_(inside)
        size = wide.abs() if terms is None else torch.maximum(wide.abs(), widened(terms[at]).abs().nan_to_num_(0, 0))
        return (size, None) if inside is None else (size.masked_fill_(outside := inside.logical_not(), 0), outside)

    whole = [sizes(places[0])] if len(places) == 1 else []  # one block is computed once for both loops
    if lowest is None and terms is None and counted is None and exact.dtype == torch.float64 and exact.is_contiguous():
        norm = torch.linalg.vector_norm(exact.view(rows, -1), dim=1, keepdim=True)
    else:
        for size, outside in whole or map(sizes, places):
            norm.hypot_(torch.linalg.vector_norm(size.reshape(rows, -1), dim=1, keepdim=True))
            count.sub_(0 if outside is None else outside.reshape(rows, -1).count_nonzero(1)[:, None])
    norm = norm.clamp_(min=torch.finfo(result.dtype).tiny)
    rms, start = norm / count.add_(shape.numel()).clamp_(min=1).sqrt_(), 0
    for at, (size, outside) in zip(places, whole or map(sizes, places), strict=True):
        error = _difference(result[at], exact[at]).abs_().sub_(underflow_of(result.dtype)).clamp_(0, _LARGEST)
        error = error.nan_to_num_(_LARGEST) if outside is None else error.nan_to_num_(_LARGEST).masked_fill_(outside, 0)
        error, size = error.reshape(rows, -1), size.reshape(rows, -1)
        spread.hypot_(torch.linalg.vector_norm(error, dim=1, keepdim=True))
        own = torch.stack([each[:, -start % step :: step] for each in (error, size)])
        sample.narrow(2, -(-start // step), own.shape[2]).copy_(own)
        start += error.shape[1]
        torch.maximum(worst, error.div_(size.add_(rms)).amax(1, keepdim=True), out=worst)
    return torch.cat([torch.maximum(spread / norm, _median_error(sample[0], sample[1], rms)), worst], 1)


def _difference(result: Tensor, exact: Tensor) -> Tensor:
    """In new memory, and in float64."""
    if result.is_cuda and result.dtype in WIDER and exact.dtype is torch.float64:
        return result - exact
    wide = widened(result)
    return wide.sub(widened(exact)) if wide is result else wide.sub_(widened(exact))


def _median_error(error: Tensor, size: Tensor, rms: Tensor) -> Tensor:
    """The typical element's relative error. It equals the RMS error for even noise, and no huge channel hides it."""
    shares = (error / (size + _FAINT * rms)).masked_fill_(size == 0, math.nan)
    return shares.nanmedian(1, keepdim=True).values.nan_to_num_(0.0)


@functools.cache
def _prime_from(least: int) -> int:
    """A step that does not keep to a few of a tensor's channels. Their counts have only small factors."""
    return next(n for n in itertools.count(max(least, 11)) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def error_at_most(result: Tensor, exact: Tensor) -> RelativeError:
    """A cheaper `error_of`, which counts masks and sets the worst element against the RMS. Infinity makes it NaN."""
    size = spread = worst = 0.0
    for own, wide in in_blocks((_real(result), _real(exact)), _piece(exact)):
        error = _difference(own, wide)
        found = torch.stack([_norm(widened(wide)), _norm(error), error.abs_().max()]).tolist()
        size, spread, worst = math.hypot(size, found[0]), math.hypot(spread, found[1]), max(found[2], worst)
    size = max(size, torch.finfo(result.dtype).tiny)
    return RelativeError(spread / size, worst * _real(exact).numel() ** 0.5 / size)


def is_each_within(result: Tensor, exact: Tensor, share: float) -> bool:
    """Whether no element is further off, as when each was rounded once. Neither number of the error is larger then."""
    result, exact = _real(result), _real(exact)
    size, faint = _norm(exact), _FAINT / exact.numel() ** 0.5
    for own, wide in in_blocks((result, exact), _piece(exact)):
        shares = _difference(own, wide).abs_().div_(wide.abs().add_(size, alpha=faint))
        worst, lowest = torch.stack([shares.max(), wide.min()]).tolist()
        if not (worst <= share and lowest > MASK):
            return False
    return True


def fetched(errors: Sequence[Tensor]) -> list[RelativeError]:
    """Errors, or rows of them, as numbers."""
    rows = [row for each in errors for row in each.view(-1, 2).tolist()]
    return [RelativeError(clipped(rms), clipped(worst)) for rms, worst in rows]


def largest(errors: Iterable[RelativeError]) -> RelativeError:
    errors = list(errors)
    return RelativeError(max(error.rms for error in errors), max(error.worst for error in errors))


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _piece(tensor: Tensor) -> int:
    return _PIECE if tensor.is_cpu else _GPU_PIECE


def _norm(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor)


def _zeros(beside: Tensor, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float64, device=float64_device(beside.device))
