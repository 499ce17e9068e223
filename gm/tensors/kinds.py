"""What kind of tensor a value is, and its conversion to a kind that torch can compute with."""

from __future__ import annotations

import functools
import re

import torch
from torch import Tensor

SIXTEEN_BITS = (torch.float16, torch.bfloat16)
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes, for looking at bits
# The dtypes whose rounding is noise. Rounding to fewer bits is part of what a model computes.
WIDER = dict.fromkeys((torch.float32, *SIXTEEN_BITS), torch.float64) | {
    getattr(torch, name): torch.complex128 for name in ("complex64", "complex32", "bcomplex32") if hasattr(torch, name)
}
WIDE = frozenset(WIDER.values())
_MOST_AROUND = 1 << 24  # elements that are copied beside a view's own. More are a data set that it is a batch of
_WITHOUT_FLOAT64 = ("mps",)  # kinds of device
_NUMBERS = re.compile(r"torch\.(bool|q?u?int(8|16|32|64)|quint\dx\d|b?float(16|32|64)|float8_\w+|b?complex\d+)")


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def size_of(dtype: torch.dtype) -> int:
    """The bytes of one element. Before torch 2.1 a dtype does not tell."""
    return getattr(dtype, "itemsize", None) or torch._utils._element_size(dtype)


@functools.cache
def is_opaque(dtype: torch.dtype) -> bool:
    """Whether torch stores it and cannot convert it to a number, as with packed float4, `bits8` and `uint4`."""
    return not _NUMBERS.fullmatch(str(dtype))


def is_inexact(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and _rounds(leaf.dtype)


@functools.cache
def _rounds(dtype: torch.dtype) -> bool:
    return (dtype.is_floating_point or dtype.is_complex) and not is_opaque(dtype)


def is_float8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1


def is_narrow(value: object) -> bool:
    """Whether it is a tensor that float64 would hold more exactly."""
    return isinstance(value, Tensor) and value.dtype in WIDER and not value.is_mkldnn


def holds_values(kind: type[Tensor]) -> bool:
    """A subclass with its own dispatch, such as a DTensor, only wraps other tensors."""
    return kind is Tensor or kind.__torch_dispatch__ is torch.nn.Parameter.__torch_dispatch__


def has_memory(tensor: Tensor) -> bool:
    """Whether its elements lie in a storage of its own, as its strides say."""
    if (type(tensor) is not Tensor and not holds_values(type(tensor))) or tensor.layout is not torch.strided:
        return False
    return not (tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor._is_zerotensor())


def has_float_memory(tensor: Tensor) -> bool:
    """Whether it has memory, and is narrow or float64."""
    return has_memory(tensor) and (is_narrow(tensor) or tensor.dtype == torch.float64)


def dense(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested


def float64_device(device: torch.device) -> torch.device:
    """The device itself if it has float64, and else the CPU. MPS has none, and nor have some of Intel's GPUs."""
    if device.type == "xpu":
        has_float64 = getattr(torch.xpu.get_device_properties(device), "has_fp64", True)
    else:
        has_float64 = device.type not in _WITHOUT_FLOAT64
    return device if has_float64 else torch.device("cpu")


def beside_float64(tensor: Tensor) -> Tensor:
    """The tensor in its own dtype, on a device that has float64."""
    return tensor if (device := float64_device(tensor.device)) == tensor.device else tensor.to(device)


def widened(tensor: Tensor) -> Tensor:
    """In float64 or complex128, on a device that has those. From MPS, moving and casting at once gives zeros."""
    placed = tensor if tensor.is_cpu or tensor.is_cuda else beside_float64(tensor)
    return placed.to(torch.complex128) if tensor.is_complex() else placed.double()


def widened_to(dtype: torch.dtype | None, tensor: Tensor) -> Tensor:
    is_real = is_inexact(tensor) and not tensor.is_complex()
    is_narrower = dtype and is_real and tensor.element_size() * 8 < torch.finfo(dtype).bits
    return tensor.to(dtype) if is_narrower else tensor


def comparable(tensor: Tensor) -> Tensor:
    """torch has few kernels for 8-bit floats, complex32 and wide unsigned integers. An opaque dtype gives its bits."""
    if is_opaque(tensor.dtype):
        return tensor.view(WORDS[tensor.element_size()])
    if tensor.is_floating_point():
        return tensor.float() if tensor.element_size() == 1 else tensor
    if tensor.is_complex():
        return tensor.to(torch.complex64) if tensor.element_size() == 4 else tensor
    return tensor.long() if "uint" in str(tensor.dtype) and tensor.element_size() > 1 else tensor


def bits_of(tensor: Tensor) -> Tensor:
    """Each element as an integer of its size, and a complex one as two."""
    if not (tensor.is_complex() or tensor.is_neg() or tensor.requires_grad):
        return tensor.view(WORDS[tensor.element_size()])
    plain = tensor.detach().resolve_conj().resolve_neg()
    real = torch.view_as_real(plain) if plain.is_complex() else plain
    return real.view(WORDS[real.element_size()])


def checksum_of(tensor: Tensor) -> Tensor:
    """Its bits, summed in words of 64. In its own width, negating an even number of values would change nothing."""
    bits = _in_memory_order(bits_of(tensor)).contiguous().view(-1)
    in_a_word = 8 // bits.element_size()
    if not bits.numel():
        return bits.sum()
    if in_a_word == 1:  # no word is wider
        return bits.sum() + bits.amax()
    can_be_read = bits.is_cpu or not bits.data_ptr() % 8  # weights that are mapped from a file often start anywhere
    if bits.numel() % in_a_word or bits.storage_offset() % in_a_word or not can_be_read:
        bits = torch.cat([bits, bits.new_zeros(-bits.numel() % in_a_word)])
    return bits.view(torch.int64).sum()


def _in_memory_order(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() or 0 in tensor.stride():
        return tensor
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def copy_on(tensor: Tensor, device: torch.device) -> Tensor:
    """A detached copy, also of the dtypes that torch has no kernel to copy."""
    if is_opaque(tensor.dtype):
        return comparable(tensor.detach()).to(device, copy=True).view(tensor.dtype)
    is_packed = tensor.is_quantized and "x" in dtype_name(tensor)  # no operator writes into these either
    return tensor.detach().to(device, copy=not is_packed)


def laid_out_like(original: Tensor, values: Tensor) -> Tensor:
    """`values` with the strides and the offset of a view, which a copy loses. Code may depend on both.

    What lies between the view's elements comes along, so that such code reads what it would have.
    """
    if not has_memory(original) or is_opaque(original.dtype) or original.is_conj() or not original.numel():
        return values
    offset, strides = int(original.storage_offset()), original.stride()
    extent = offset + 1 + sum((length - 1) * stride for length, stride in zip(original.shape, strides, strict=True))
    if (offset, strides) == (values.storage_offset(), values.stride()) or extent > _MOST_AROUND + 4 * original.numel():
        return values
    if 0 in strides and values.requires_grad:  # each element has a gradient of its own
        return values
    memory = original.detach().as_strided([extent], [1], 0).to(values.device, values.dtype, copy=True)
    view = memory.as_strided(original.shape, strides, offset)
    held = held_index(original)
    (view[held] if 0 in strides else view).copy_(values[held])
    return view


def chunks_of(tensor: Tensor, size: int) -> tuple[Tensor, ...]:
    """Flat, real views of a tensor's memory, for changing it in place. There are none if that has gaps or overlaps."""
    if not is_dense(tensor) or tensor.is_conj():
        return ()
    data = _in_memory_order(torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.data)
    if not data.is_contiguous():
        return ()
    return data.view(-1).split(size) if data.numel() > size else (data.view(-1),)


def without_repeats(tensor: Tensor) -> Tensor:
    """The elements that an expanded tensor really holds."""
    if tensor.layout is not torch.strided or tensor.is_nested or 0 not in tensor.stride() or tensor.is_quantized:
        return tensor
    return tensor[held_index(tensor)]


def held_index(tensor: Tensor) -> tuple[slice, ...]:
    """Picks those elements, also of another tensor of its shape."""
    return tuple(slice(None if stride else 1) for stride in tensor.stride())


@functools.cache
def unit_of(dtype: torch.dtype) -> float:
    """The most that one rounding moves a value, as a share of it."""
    return torch.finfo(dtype).eps / 2


def underflow_of(dtype: torch.dtype) -> float:
    """The size below which a value may become zero. GPUs may flush subnormal values, but not those of float16."""
    info = torch.finfo(dtype)
    return info.tiny * info.eps if dtype == torch.float16 else info.tiny


def is_transformed(tensor: Tensor) -> bool:
    """Whether it is a stand-in of `torch.func` or of a compiler."""
    is_wrapped = getattr(getattr(torch._C, "_functorch", None), "is_functorch_wrapped_tensor", lambda _: False)
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor") or is_wrapped(tensor)
