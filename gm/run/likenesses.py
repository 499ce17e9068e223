"""The dtypes and strides that a real call's results would have. The model gets its twins rounded into those."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gm.run.operators import Call, Operator, described
from gm.tensors.kinds import SIXTEEN_BITS, WIDE, WIDER, has_memory, is_narrow
from gm.tensors.tree import mapped, tensors_in

_KEEP_THEIR_DTYPE = frozenset(("mm", "addmm", "bmm", "baddbmm"))  # and are slow in 16 bits on many CPUs
_SUMS = ("sum", "mean")
_LAID_OUT_ALIKE = frozenset((*_KEEP_THEIR_DTYPE, *_SUMS, "cat"))  # in every dtype
_CONVOLUTIONS = ("convolution", "convolution_backward")


class Likenesses:
    def __init__(self) -> None:
        self._known: dict[tuple[Operator, str], Any] = {}

    def of(self, call: Call, exact: Any) -> Any:
        """Results with the dtypes and strides of the real call's. A draw cannot be made twice, and follows a rule."""
        if not any(tensor.dtype in WIDE for tensor in tensors_in(exact)):
            return exact
        if call.operator.name in _CONVOLUTIONS and call.operator.is_torchs and all(map(has_memory, call.tensors())):
            return self._as_before(call)
        if call.operator.kind != "random" and call.operator.name not in _KEEP_THEIR_DTYPE:
            try:
                return call.with_copies_to_write().run()
            except RuntimeError as error:  # a CPU that stands in for a GPU lacks some 16-bit kernels
                if "not implemented for" not in str(error):
                    raise
        given = (tensor.dtype for tensor in call.tensors() if tensor.dtype in WIDER or tensor.dtype in WIDE)
        dtype = call.argument("dtype") or call.argument("out_dtype") or next(given, torch.get_default_dtype())
        return mapped(lambda x: x.to(dtype) if isinstance(x, Tensor) and x.dtype in WIDE else x, exact)

    def _as_before(self, call: Call) -> Any:
        """Blank results like those of the first call that had such arguments. 16 bits are slow on many CPUs."""
        name, first = (call.operator, repr(call.map(described).args)), call.args[0]
        if name not in self._known:
            is_slow = first.dtype in SIXTEEN_BITS and first.device.type == "cpu"
            real = (call.map(lambda x: x.float() if is_narrow(x) else x) if is_slow else call).run()
            self._known[name] = mapped(lambda x: _blank_like(x, first.dtype, "meta"), real)
        return mapped(lambda x: _blank_like(x, first.dtype, first.device), self._known[name])


def plain_dtype(call: Call, exact: Any) -> torch.dtype | None:
    """That of the real result, if this is sure to be the exact one rounded, with the same strides. Most are."""
    operator, given = call.operator, call.tensors()
    if not (operator.is_pointwise or operator.name in _LAID_OUT_ALIKE) or operator.writes:
        return None
    if operator.may_take_dtype and (operator.name not in _SUMS or call.argument("dtype") or not operator.is_torchs):
        return None
    if type(exact) is not Tensor or exact.dtype is not torch.float64 or not given or not has_memory(exact):
        return None
    dtype = given[0].dtype
    for tensor in given:
        if tensor.dtype is not dtype:
            return None
    is_plain = dtype in WIDER and not dtype.is_complex and exact.is_contiguous() and not exact.storage_offset()
    return dtype if is_plain else None


def _blank_like(tensor: Tensor | None, dtype: torch.dtype, device: torch.device | str) -> Tensor | None:
    """Zeros, since a stray NaN would look like the work of a kernel that gm cannot see."""
    if tensor is None:
        return None
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=device).zero_()
