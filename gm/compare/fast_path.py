"""Fast tests that pass most of a close pair of tensors in little memory, and leave the rest to the exact rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

SCREENED = (torch.float32, torch.float64)
_CPU_BYTES = 1 << 20  # of buffers: with the slices of both tensors, they stay in the processor's cache
_GPU_BYTES = 28 << 20  # of buffers: an H100 waits for launches, so as much as fits in 32 MB
_FEW = 1 << 14  # elements: up to here a step costs more than its arithmetic, so `atol` alone is tried first
_MARGIN = 1 - 2**-10  # far above float32 rounding, so a screen passes nothing that the exact rule fails
_LEAST = 1e-30  # what is smaller is too near float32's underflow for that margin

Pair = tuple[Tensor, Tensor]


def doubtful_pieces(actual: Tensor, expected: Tensor, rtol: float, atol: float) -> list[Pair]:
    """The pieces that do not pass `|actual - expected| <= atol + rtol * |expected|` with room to spare."""
    pairs = [(actual, expected)]
    if actual.dtype not in SCREENED or min(rtol or 1, atol or 1) < _LEAST:
        return pairs
    rtol, atol = min(rtol, 1.0) * _MARGIN, atol * _MARGIN
    if actual.numel() <= _FEW and (worst := float((actual - expected).abs_().max())) <= atol and worst < math.inf:
        return []

    def squares(a: Tensor, e: Tensor, error: Tensor) -> Tensor:
        """The root of the sum of the squares is at least 70% of the limit, and takes one buffer and fewer steps."""
        torch.sub(a, e, out=error).mul_(error)
        return error.addcmul_(e, e, value=-rtol * rtol) if rtol else error

    def sizes(a: Tensor, e: Tensor, error: Tensor, size: Tensor) -> Tensor:
        return torch.sub(a, e, out=error).abs_().sub_(torch.abs(e, out=size), alpha=rtol)

    if atol * atol > _LEAST:
        pairs = _over(pairs, squares, atol * atol, buffers=1)
    return pairs and _over(pairs, sizes, atol, buffers=2)


def pieces(pairs: Iterable[Pair], size: int) -> Iterator[Pair]:
    """Views of at most `size` elements, in the order of the flattened tensors."""
    for actual, expected in pairs:
        if actual.numel() <= size:
            yield actual, expected
        elif actual.is_contiguous() and expected.is_contiguous():
            yield from zip(actual.view(-1).split(size), expected.view(-1).split(size), strict=True)
        elif len(actual) == 1:
            yield from pieces([(actual[0], expected[0])], size)
        else:
            rows = max(1, size * len(actual) // actual.numel())
            yield from pieces(zip(actual.split(rows), expected.split(rows), strict=True), size)


def _over(pairs: list[Pair], excess: Callable[..., Tensor], most: float, *, buffers: int) -> list[Pair]:
    """The pieces whose `excess` is above `most` or not finite. Two values per piece leave the device, all at once."""
    first = pairs[0][0]
    budget = _CPU_BYTES if first.device.type == "cpu" else _GPU_BYTES
    pairs = list(pieces(pairs, budget // (buffers * first.element_size())))
    room = max(a.numel() for a, _ in pairs)
    whole, ends = [torch.empty(room, dtype=first.dtype, device=first.device) for _ in range(buffers)], list[Tensor]()
    for a, e in pairs:
        fitted = whole if a.shape == (room,) else [buffer[: a.numel()].view(a.shape) for buffer in whole]
        ends += torch.aminmax(excess(a, e, *fitted))
    found = torch.stack(ends).tolist()
    spans = zip(pairs, found[::2], found[1::2], strict=True)
    return [pair for pair, low, high in spans if not (math.isfinite(low + high) and high <= most)]
