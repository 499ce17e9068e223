"""Running each operator in float64, whatever dtypes the model holds, makes or casts to."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from gm.run.operators import Call
from gm.run.stream import Interceptor, Proceed
from gm.tensors import portable_rng
from gm.tensors.kinds import chunks_of, is_dense, is_inexact, is_opaque, without_repeats
from gm.tensors.tree import mapped

LAST_BIT = 2.0**-23  # of float32
_WIDE = (torch.float64, torch.complex128)
_PIECE = {"cpu": 1 << 22}  # elements of a weight or of attention scores that are widened at a time: 32 MB,
_GPU_PIECE = 1 << 25  # and 256 MB where each launch has to be waited for
_CHUNK = 1 << 18  # elements that are nudged at a time: the temporaries stay in the processor's cache
# These make the constants that other code keeps in a float32 table: frequencies, windows and scales.
_CONSTANT_MAKERS = frozenset(("div", "pow", "exp", "log", "sqrt", "rsqrt", "reciprocal", "sin", "cos", "linspace"))


class WritesNarrowTensor(Exception):
    """An operator writes into one of the model's own tensors, which would round the result."""


class Nudge:
    """Moves each element of a float64 tensor by up to `size` of itself, in place.

    Multiples of 1/8 stay, as 0, 1, 0.5 and a mask's -1e9 are: they are the same in every dtype and on every machine.
    """

    def __init__(self, sample: int, size: float = LAST_BIT, *, spares_round: bool = True) -> None:
        self._spares_round = spares_round
        self._size, self._count = size, sample * 104_729  # primes, so that no two chunks get the same numbers

    def __call__(self, tensor: Tensor) -> Tensor:
        for chunk in chunks_of(tensor, _CHUNK):
            self._count += 7_919
            start = self._count % _CHUNK
            step = _spread(chunk.device)[start : start + len(chunk)] * self._size
            if self._spares_round:
                step.mul_((chunk * 8).frac_().nan_to_num_(0.0).sign_())
            chunk.mul_(step.add_(1))
        return tensor


class Widening(Interceptor):
    """Widens an operator's arguments as it is called, so that the model's weights are never copied as a whole."""

    def __init__(self, nudge: Nudge | None = None) -> None:
        self._nudge = nudge
        self.in_float32: set[str] = set()  # operators that have no float64 kernel

    def widen(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return _wide(value)
        if not is_narrow(value):
            return value
        held = without_repeats(value)
        wide = held.to(_wide(value.dtype))
        wide = self._nudge(wide) if self._nudge else wide
        return wide if held is value else wide.expand(value.shape)

    def operator(self, call: Call, proceed: Proceed) -> Any:
        operator = call.operator
        if operator.kind == "view":
            return proceed(call)
        if operator.writes and any(map(is_narrow, call.written())):
            raise WritesNarrowTensor(f"{operator.label} writes into a tensor that cannot be widened")
        if operator.kind == "lookup" and isinstance(call.args[0], Tensor):  # one row of a table needs no more than that
            return mapped(self.widen, proceed(call))
        if operator.name in ("mm", "addmm") and not operator.writes and _is_large(call.args[operator.factors[1]]):
            return self._by_columns(call, proceed)
        result = self._widest(call, proceed)
        if self._nudge and operator.name in _CONSTANT_MAKERS and is_inexact(result):
            self._nudge(result)
        return result

    def attention(self, call: Call, proceed: Proceed) -> Any:
        """float64 has only the plain kernel, which holds all the scores, so long sequences go by blocks of queries."""
        named = dict(zip(call.operator.parameters, call.args, strict=False)) | call.kwargs
        call = call.with_arguments((), named).map(self.widen)
        query, keys, mask = call.argument("query"), call.argument("key"), call.argument("attn_mask")
        if query.is_nested or call.argument("dropout_p"):  # by blocks it would make several draws in place of one
            return proceed(call)
        length = query.shape[-2]
        rows = max(1, _piece(query) // max(1, math.prod(query.shape[:-2]) * keys.shape[-2]))
        if rows >= length:
            return proceed(call)
        if call.argument("is_causal"):
            mask = torch.ones(length, keys.shape[-2], dtype=torch.bool, device=query.device).tril()
        blocks = []
        for start in range(0, length, rows):
            own = mask if mask is None or mask.ndim < 2 or mask.shape[-2] == 1 else mask[..., start : start + rows, :]
            changed = {"query": query[..., start : start + rows, :], "attn_mask": own, "is_causal": False}
            blocks.append(proceed(call.with_arguments((), call.kwargs | changed)))
        return torch.cat(blocks, -2)

    def _widest(self, call: Call, proceed: Proceed) -> Any:
        if "half_to_float" in call.operator.parameters:
            call = call.with_argument(2, False)
        if call.operator.label in self.in_float32:
            return self._in_float32(call, proceed)
        try:
            result = proceed(call.map(self.widen))
        except RuntimeError:
            result = self._in_float32(call, proceed)
            self.in_float32.add(call.operator.label)
        return result if call.operator.writes else mapped(self.widen, result)

    def _in_float32(self, call: Call, proceed: Proceed) -> Any:
        single = call.map(lambda value: _single(self.widen(value) if self._nudge else value))
        result = proceed(single)
        originals = {id(copy): own.copy_(copy) for own, copy in zip(call.written(), single.written(), strict=True)}
        return mapped(lambda value: originals[id(value)] if id(value) in originals else self.widen(value), result)

    def _by_columns(self, call: Call, proceed: Proceed) -> Tensor:
        place = call.operator.factors[1]
        weight, call = call.args[place], call.with_argument(place - 1, self.widen(call.args[place - 1]))
        width, results = max(1, _piece(weight) // len(weight)), []
        for start in range(0, weight.shape[1], width):
            piece = call.with_argument(place, weight[:, start : start + width])
            if call.operator.name == "addmm" and call.args[0].shape[-1:] == weight.shape[1:]:
                piece = piece.with_argument(0, call.args[0][..., start : start + width])
            results.append(self._widest(piece, proceed))
        return torch.cat(results, 1)


def is_narrow(value: object) -> bool:
    return isinstance(value, Tensor) and is_inexact(value) and value.dtype not in _WIDE


def _wide(dtype: torch.dtype) -> torch.dtype:
    return dtype if not _is_inexact(dtype) else torch.complex128 if dtype.is_complex else torch.float64


def _is_inexact(dtype: torch.dtype) -> bool:
    return (dtype.is_floating_point or dtype.is_complex) and not is_opaque(dtype)


def _single(value: Any) -> Any:
    dtype = value.dtype if isinstance(value, Tensor) else value
    if not isinstance(dtype, torch.dtype) or not _is_inexact(dtype):
        return value
    single = torch.complex64 if dtype.is_complex else torch.float32
    return value.to(single) if isinstance(value, Tensor) else single


def _piece(tensor: Tensor) -> int:
    return _PIECE.get(tensor.device.type, _GPU_PIECE)


def _is_large(weight: Tensor) -> bool:
    return is_narrow(weight) and is_dense(weight) and weight.numel() > _piece(weight)


@functools.cache
def _spread(device: torch.device) -> Tensor:
    return (torch.from_numpy(portable_rng.uniform("nudge", 2 * _CHUNK)).double() * 2 - 1).to(device)
