"""The rounding of tf32, fp16 and bf16: emulated where the hardware lacks it, and varied to give several samples."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gm.key import Precision
from gm.run.operators import Call
from gm.run.settings import setting, without_fused_transformer
from gm.run.stream import Interceptor, Proceed
from gm.tensors.kinds import SIXTEEN_BITS
from gm.tensors.tree import mapped

MANTISSA_BITS: dict[Precision, int] = {"fp32": 23, "tf32": 10, "fp16": 10, "bf16": 7}


class Rounding(Interceptor):
    """Rounds the factors of products to `bits`, or only shakes them by that much if the hardware rounds them itself.

    Sample 0 rounds to nearest. Every other sample first moves each first factor by up to half a step, so that its
    rounding errors are new ones: one sample alone can be small by luck.
    """

    def __init__(
        self, bits: int, sample: int, *, factors: bool = False, results: bool = False, only_16_bits: bool = False
    ) -> None:
        self._only_16_bits = only_16_bits
        self._bits, self._sample, self._factors, self._results = bits, sample, factors, results
        self._generators: dict[torch.device, torch.Generator] = {}
        self._has_onednn = torch.backends.mkldnn.enabled

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """oneDNN's RNNs and the fused transformer would hide their products."""
        with setting(torch.backends.mkldnn, "enabled", False), without_fused_transformer():
            yield

    def operator(self, call: Call, proceed: Proceed) -> Any:
        operator = call.operator
        if operator.writes or operator.kind == "view":
            return proceed(call)
        if operator.factors and call.args[operator.factors[0]].is_floating_point():
            result = self._product(call, proceed)
        else:
            try:
                result = proceed(call)
            except RuntimeError as error:
                if "not implemented for" not in str(error):
                    raise
                result = _in_float32(call, proceed)
        return mapped(self._rounded, result) if self._results else result

    def _product(self, call: Call, proceed: Proceed) -> Any:
        places = call.operator.factors
        first = call.args[places[0]]
        if self._sample and (first.dtype in SIXTEEN_BITS or not self._only_16_bits):
            call = call.with_argument(places[0], self._shaken(first))
        for place in places if self._factors else ():
            call = call.with_argument(place, mapped(self._rounded, call.args[place]))
        with setting(torch.backends.mkldnn, "enabled", self._has_onednn):
            is_emulated = first.device.type == "cpu" and first.dtype in SIXTEEN_BITS
            return _in_float32(call, proceed) if is_emulated else proceed(call)

    def _shaken(self, tensor: Tensor) -> Tensor:
        if tensor.device not in self._generators:
            self._generators[tensor.device] = torch.Generator(tensor.device).manual_seed(self._sample)
        step = 2.0**-self._bits
        factor = torch.empty_like(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
        factor.uniform_(1 - step / 2, 1 + step / 2, generator=self._generators[tensor.device])
        return factor.mul_(tensor).to(tensor.dtype)

    def _rounded(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.dtype != torch.float32 or value.layout != torch.strided:
            return value
        dropped = 1 << (MANTISSA_BITS["fp32"] - self._bits)
        rounded = (value.view(torch.int32) + dropped // 2).bitwise_and_(-dropped).view(torch.float32)
        return torch.where(rounded.isfinite(), rounded, value) if self._results else rounded


def _in_float32(call: Call, proceed: Proceed) -> Any:
    """16-bit operands, float32 sums and a 16-bit result: what tensor cores do, and fast on any CPU."""
    seen: list[torch.dtype] = []

    def widen(value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype in SIXTEEN_BITS:
            seen.append(value.dtype)
            return value.float()
        return value

    def narrow(value: Any) -> Any:
        return value.to(seen[0]) if seen and isinstance(value, Tensor) and value.dtype == torch.float32 else value

    result, operator = proceed(call.map(widen)), call.operator
    if "attention" in operator.name and not operator.is_backward and isinstance(result, tuple):
        return (narrow(result[0]), *result[1:])  # its log-sum-exp is float32 at every precision
    return mapped(narrow, result)
