"""Scaled, grouped and quantised matrix products."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gm.run.formulas.pieces import Widen
from gm.run.operators import Call
from gm.tensors.kinds import is_float8, is_inexact

_BLOCK = 128  # elements that share a scale, if that is neither the whole tensor's nor a row's


def formula_of(call: Call) -> Callable[[Call, Widen], Any] | None:
    name = call.operator.name
    if name == "_grouped_mm":
        return _grouped
    if name in _QUANTISED and not call.operator.writes:
        return _QUANTISED[name]
    if name not in ("_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm") or call.operator.writes:
        return None
    scales = [scale for side in "ab" for scale in _scales(call, side)]
    is_plain = len(scales) <= 2 and not any(map(is_float8, scales))  # the others are stored in the hardware's own order
    return (_grouped if "grouped" in name else _scaled) if is_plain and all(map(is_inexact, call.args[:2])) else None


def _scaled(call: Call, widen: Widen) -> Any:
    first, second = (widen(each).double() for each in call.args[:2])
    for scale in _scales(call, "a"):
        first = first * _spread(widen(scale), first)
    for scale in _scales(call, "b"):
        second = second * _spread(widen(scale), second)
    result = first @ second
    if (bias := call.argument("bias")) is not None:
        result += widen(bias)
    if (dtype := call.argument("out_dtype") or call.args[0].dtype).itemsize == 1:
        most = torch.finfo(dtype).max
        result = result.clamp(-most, most).to(dtype)
    return (result, None) if call.operator.results > 1 else result


def _of_integers(call: Call, _: Widen) -> Tensor:
    """float64 holds every sum of products of 8 bits."""
    return (call.args[0].double() @ call.args[1].double()).int()


def _by_int8(call: Call, widen: Widen) -> Tensor:
    rows, codes, scales = call.args
    return widen(rows) @ codes.double().T * widen(scales)


def _by_int4(call: Call, widen: Widen) -> Tensor:
    """Each device packs the codes in its own order, so the kernel is asked for them: with scales of 1, for an identity.

    They are whole numbers up to 8, which a kernel that is off by under 6% still gives away.
    """
    rows, packed, group, scales_and_zeros = call.args
    width, plain = rows.shape[-1], torch.zeros_like(scales_and_zeros, dtype=torch.bfloat16)
    plain[..., 0] = 1
    identity = torch.eye(width, dtype=torch.bfloat16, device=rows.device)
    codes = call.with_arguments((identity, packed, group, plain), {}).run().double().round_().clamp_(-8, 7)
    scales, zeros = widen(scales_and_zeros)[:, None].unbind(-1)
    return widen(rows) @ (codes.view(-1, group, codes.shape[-1]) * scales + zeros).flatten(0, 1)


_QUANTISED = {
    "_int_mm": _of_integers,
    "_weight_int8pack_mm": _by_int8,
    "_weight_int4pack_mm": _by_int4,
    "_weight_int4pack_mm_for_cpu": _by_int4,
}


def _scales(call: Call, side: str) -> list[Tensor]:
    given = call.argument(f"scale_{side}")
    return [] if given is None else list(given) if isinstance(given, (list, tuple)) else [given]


def _spread(scale: Tensor, factor: Tensor) -> Tensor:
    if scale.ndim < 2:
        return scale
    for axis, extent in enumerate(factor.shape):
        if scale.shape[axis] not in (1, extent):
            scale = scale.repeat_interleave(_BLOCK, axis).narrow(axis, 0, extent)
    return scale


def _grouped(call: Call, widen: Widen) -> Tensor:
    """A factor of two dimensions is cut at the offsets, and one of three is a stack. Each group is widened alone."""
    first, second, offsets = *call.args[:2], call.argument("offs")
    ends = None if offsets is None else offsets.tolist()
    cuts = [slice(None)] * len(first) if ends is None else [slice(*each) for each in itertools.pairwise([0, *ends])]
    is_stack = first.ndim == second.ndim
    result = first.new_zeros(*[len(cuts)] * is_stack, first.shape[-2], second.shape[-1], dtype=torch.float64)
    for group, cut in enumerate(cuts):
        rows, inner, columns = (cut if is_cut else slice(None) for is_cut in _cut_axes(first, second))
        left = first[group] if first.ndim == 3 else first[rows, inner]
        right = second[group] if second.ndim == 3 else second[inner, columns]
        product = widen(left).double() @ widen(right).double()
        for scale in _scales(call, "a"):
            product *= widen(scale.view(len(cuts), -1)[group] if is_stack or first.ndim == 3 else scale[rows])[:, None]
        for scale in _scales(call, "b"):
            product *= widen(scale.view(len(cuts), -1)[group] if is_stack or second.ndim == 3 else scale[columns])
        result[group if is_stack else (rows, columns)] = product
    return result


def _cut_axes(first: Tensor, second: Tensor) -> tuple[bool, bool, bool]:
    """Of the rows, the summed axis and the columns."""
    shape = first.ndim, second.ndim
    return shape == (2, 3), shape == (2, 2), shape == (3, 2)
