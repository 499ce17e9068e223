"""The format of `torch.save` before torch 1.6, which torch 2.16 reads only by running the code in it.

It is five pickles (a magic number, a version, facts about the machine, the value, and the keys of its storages), and
then each storage as a count and its bytes. While they are read, tensors are plain records, so a file can call nothing
of torch's.
"""

from __future__ import annotations

import collections
import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gm.tensors.kinds import size_of

_MAGIC = 0x1950A86A20F9469CFC6C  # torch.serialization.MAGIC_NUMBER
_COUNT_BYTES = 8
_DTYPES = {
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ShortStorage": "int16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
}


@dataclass(frozen=True)
class _View:
    storage: str
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


def load_unzipped(data: bytes) -> object:
    """Raises `pickle.UnpicklingError` for a file that holds more than dense tensors and plain containers."""
    file, dtypes = io.BytesIO(data), dict[str, str]()
    if _Unpickler(file, dtypes).load() != _MAGIC:
        raise pickle.UnpicklingError("torch.save did not write it")
    _, machine, value, keys = (_Unpickler(file, dtypes).load() for _ in range(4))
    if not machine["little_endian"]:
        raise ValueError("a big-endian machine wrote it")
    return _with_tensors(value, {key: _storage(file, getattr(torch, dtypes[key])) for key in keys})


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, dtypes: dict[str, str]) -> None:
        """It adds the dtype of each storage that it meets to `dtypes`."""
        super().__init__(file, encoding="utf-8")
        self._dtypes = dtypes

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "torch" | "torch.cuda", _ if name in _DTYPES:
                return _DTYPES[name]
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *parts: _view(*parts)  # a new function, since a pickle can set attributes
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch", "Size":
                return tuple
        raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")

    def persistent_load(self, saved: Any) -> str:
        match saved:
            case "storage", str(dtype), str(key), _, _, None if dtype in _DTYPES.values():
                self._dtypes[key] = dtype
                return key
        raise pickle.UnpicklingError("it refers to something other than a whole storage")


def _view(storage: str, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *rest: Any) -> _View:
    """After the stride come `requires_grad`, the hooks, and flags that say if the view negates or conjugates."""
    if any(rest[2:]):
        raise pickle.UnpicklingError("it holds a negated or conjugated view")
    return _View(storage, size, stride, offset)


def _storage(file: io.BytesIO, dtype: torch.dtype) -> Tensor:
    size = int.from_bytes(file.read(_COUNT_BYTES), "little") * size_of(dtype)
    if len(data := bytearray(file.read(size))) < size:
        raise EOFError("it is cut short")
    return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")


def _with_tensors(value: object, storages: dict[str, Tensor]) -> object:
    match value:
        case _View():
            return storages[value.storage].as_strided(value.size, value.stride, value.offset)
        case dict():
            return {key: _with_tensors(item, storages) for key, item in value.items()}
        case list() | tuple():
            return type(value)(_with_tensors(item, storages) for item in value)
    return value
