"""What kind of tensor a value is, and its conversion to a kind that torch can compute with."""

from __future__ import annotations

import torch
from torch import Tensor

SIXTEEN_BITS = (torch.float16, torch.bfloat16)


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def is_inexact(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def dense(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested


def widened(tensor: Tensor) -> Tensor:
    held = tensor.cpu() if tensor.device.type == "mps" else tensor  # MPS has no float64
    return held.to(torch.complex128 if tensor.is_complex() else torch.float64)


def comparable(tensor: Tensor) -> Tensor:
    """torch has few kernels for its 8-bit floats and its wide unsigned integers."""
    if tensor.is_floating_point():
        return tensor.float() if tensor.element_size() == 1 else tensor
    return tensor.long() if "uint" in str(tensor.dtype) and tensor.element_size() > 1 else tensor


def chunks_of(tensor: Tensor, size: int) -> tuple[Tensor, ...]:
    """Flat, real views of a tensor's memory, for changing it in place. There are none if that has gaps or overlaps."""
    if not is_dense(tensor) or tensor.is_conj():
        return ()
    data = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.data
    in_memory_order = data.permute(sorted(range(data.ndim), key=data.stride, reverse=True))
    return in_memory_order.view(-1).split(size) if in_memory_order.is_contiguous() else ()


def without_repeats(tensor: Tensor) -> Tensor:
    """The elements that an expanded tensor really holds."""
    if not is_dense(tensor) or 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
