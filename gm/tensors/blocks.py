"""Going through a tensor a block at a time, so that no temporary is as large as the tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from gm.tensors.kinds import is_dense, size_of
from gm.tensors.spill import counted, is_too_large, page_out, spilled

Block = tuple[slice, ...]

BLOCK = 1 << 18  # elements: a block's temporaries stay in the processor's cache
_PAGED_IN = 1 << 21  # elements of each spilled tensor that may be in memory at once: 16 MB in float64


def some_of(tensor: Tensor, count: int = 64) -> Tensor:
    """About so many elements, evenly spread. The step is odd, so that they keep to no few channels."""
    return tensor.detach().reshape(-1)[:: tensor.numel() // count | 1]


def blocks(shape: Sequence[int], size: int | None = None) -> Iterator[Block]:
    """Indices that divide a tensor into parts of at most `size` elements, in the order of the flattened tensor."""
    whole, size = tuple(slice(0, extent) for extent in shape), size or BLOCK
    if math.prod(shape) <= size:
        yield from [whole] if all(shape) else []
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= size)
    step = size // math.prod(shape[axis + 1 :])
    starts = itertools.product(*map(range, shape[:axis]), range(0, shape[axis], step))
    for number, (*outer, start) in enumerate(starts):
        if number % max(1, _PAGED_IN // size) == 0:
            page_out()
        yield (*(slice(i, i + 1) for i in outer), slice(start, min(start + step, shape[axis])), *whole[axis + 1 :])


def in_blocks(tensors: Sequence[Tensor], size: int) -> Iterable[Sequence[Tensor]]:
    """The same part of each. They have one shape, and small ones come as they are, which saves making views."""
    if 0 < tensors[0].numel() <= size:
        return [tensors]
    return ([each[block] for each in tensors] for block in blocks(tensors[0].shape, size))


def parts_of(tensor: Tensor) -> Iterator[Tensor]:
    return (tensor[block] for block in blocks(tensor.shape))


def bytes_of(tensor: Tensor, dtype: torch.dtype | None = None) -> Iterator[memoryview]:
    """The bytes of a tensor's elements in order, with each converted to `dtype` if that is given."""
    for part in parts_of(tensor.detach()):
        plain = part.resolve_conj().resolve_neg().cpu().to(dtype or part.dtype).contiguous()
        yield plain.as_strided([plain.numel()], [1]).view(torch.uint8).numpy().data


def kept(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A copy on the CPU, for gm to hold on to."""
    dtype = dtype or tensor.dtype
    if (copy := _in_a_file(tensor, dtype)) is not None:
        return copy
    plain = tensor.detach()
    return counted(plain.to(dtype=dtype, copy=True) if plain.is_cpu else plain.cpu().to(dtype))


def set_aside(tensor: Tensor) -> Tensor:
    """`kept`, for a tensor on the CPU that is gm's own already."""
    copy = _in_a_file(tensor, tensor.dtype)
    return counted(tensor) if copy is None else copy


def _in_a_file(tensor: Tensor, dtype: torch.dtype) -> Tensor | None:
    size = tensor.numel() * size_of(dtype) if is_dense(tensor) else 0
    flat = spilled(bytes_of(tensor, dtype), size) if is_too_large(size) else None
    return None if flat is None else flat.view(dtype).view(tensor.shape)
