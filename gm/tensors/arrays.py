"""The arrays of NumPy and of libraries with DLPack, such as JAX, as tensors and back."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gm.errors import UsageError
from gm.tensors.kinds import comparable


def is_array(value: object) -> bool:
    """Whether it is another library's array of numbers."""
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind in "biufc" or value.dtype.name == "bfloat16"
    return not isinstance(value, (Tensor, type)) and hasattr(value, "__dlpack__")


def from_array(array: Any, path: str) -> Tensor:
    """It may share the array's memory."""
    try:
        if not isinstance(array, (np.ndarray, np.generic)):
            return torch.from_dlpack(array)  # type: ignore[attr-defined]
        if array.dtype.name == "bfloat16":  # of ml_dtypes
            return torch.from_numpy(np.array(array, np.float32)).bfloat16()
        plain = np.require(np.asarray(array), array.dtype.newbyteorder("="), ["C", "W"])
        return torch.from_numpy(plain.copy() if any(stride < 0 for stride in plain.strides) else plain)
    except (TypeError, RuntimeError, BufferError) as error:
        kind = getattr(array, "dtype", type(array).__name__)
        raise UsageError(f"{path} is a {kind} array, which this torch cannot hold. Convert it first.") from error


def as_array(tensor: Tensor, like: Any = None) -> Any:
    """An array of the library and the dtype of `like`, or else NumPy's. That has bfloat16 values as float32."""
    plain = comparable(tensor.detach()).cpu()
    array = (plain.float() if plain.dtype == torch.bfloat16 else plain).resolve_conj().numpy()
    if like is None:
        return array
    if isinstance(like, np.ndarray):
        return array.astype(like.dtype, copy=False)
    return like.__array_namespace__().asarray(array, dtype=like.dtype)
