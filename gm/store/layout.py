"""The bytes of a safetensors file, written and read a block at a time.

They are those that the safetensors library writes. That holds whole copies in memory, which doubles what a check of a
large output takes, as `benchmarks/large_output.py` shows. gm also needs the bytes without a file, to hash a golden.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Annotated

import msgspec
import torch
from torch import Tensor

from gm.tensors.blocks import bytes_of
from gm.tensors.kinds import dtype_name, size_of
from gm.tensors.spill import is_too_large, spilled

_LENGTH_BYTES = 8  # a file starts with the header's length, and the header is padded to a multiple of this
_METADATA = "__metadata__"
# By torch's name. A file holds its tensors in this order, and then by name, which keeps each of them aligned.
_CODES = {
    **{"uint64": "U64", "int64": "I64", "float64": "F64", "float32": "F32", "uint32": "U32", "int32": "I32"},
    **{"bfloat16": "BF16", "float16": "F16", "uint16": "U16", "int16": "I16"},
    **{"float8_e5m2fnuz": "F8_E5M2FNUZ", "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e8m0fnu": "F8_E8M0"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "int8": "I8", "uint8": "U8", "bool": "BOOL"},
}
_NAMES = {code: name for name, code in _CODES.items()}
_PLACES = {name: place for place, name in enumerate(_CODES)}

_Count = Annotated[int, msgspec.Meta(ge=0)]


class AbsentDtype(Exception):
    """The file holds a dtype that this torch lacks."""


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


def storable(tensor: Tensor) -> Tensor:
    """Complex numbers as pairs, and an 8-bit float that safetensors has no code for as its bits."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.view(torch.uint8) if _is_stored_as_bits(dtype_name(tensor)) else tensor


def restored(stored: Tensor, dtype: str) -> Tensor:
    """The tensor of this dtype that `storable` was given."""
    if _is_stored_as_bits(dtype):
        if not hasattr(torch, dtype):
            raise AbsentDtype(dtype)
        return stored.view(getattr(torch, dtype))
    if dtype == "bcomplex32" and hasattr(torch, "bcomplex32"):  # which `view_as_complex` does not know
        return torch.view_as_complex(stored.view(torch.float16)).view(torch.bcomplex32)
    return torch.view_as_complex(stored) if "complex" in dtype else stored


def header_of(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    """The start of the file, with the header's length."""
    entries, end = {}, 0
    for name, tensor in _in_order(tensors):
        start, end = end, end + tensor.numel() * tensor.element_size()
        entries[name] = _Entry(_CODES[dtype_name(tensor)], tuple(tensor.shape), (start, end))
    text = msgspec.json.encode({_METADATA: metadata, **entries})
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def body_of(tensors: Mapping[str, Tensor]) -> Iterator[memoryview]:
    for _, tensor in _in_order(tensors):
        yield from bytes_of(tensor)


def tensors_from(header: memoryview, body: memoryview) -> dict[str, Tensor]:
    """Copies of a file's tensors. Raises `ValueError` or `KeyError` if the header does not describe the body."""
    texts = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
    entries = {name: msgspec.json.decode(text, type=_Entry) for name, text in texts.items() if name != _METADATA}
    tensors, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if (dtype := getattr(torch, _NAMES[entry.dtype], None)) is None:
            raise AbsentDtype(_NAMES[entry.dtype])
        start, end = end, end + math.prod(entry.shape) * size_of(dtype)
        if entry.data_offsets != (start, end) or end > len(body):
            raise ValueError(f"{name} is not where the header says")
        tensors[name] = _tensor_of(body[start:end], dtype).view(entry.shape)
    if end != len(body):
        raise ValueError("there are bytes after the last tensor")
    return tensors


def _is_stored_as_bits(dtype: str) -> bool:
    return dtype.startswith("float8_") and dtype not in _CODES


def _in_order(tensors: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
    return sorted(tensors.items(), key=lambda item: (_PLACES[dtype_name(item[1])], item[0]))


def _tensor_of(data: memoryview, dtype: torch.dtype) -> Tensor:
    if is_too_large(len(data)) and (flat := spilled([data], len(data))) is not None:
        return flat.view(dtype)
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
