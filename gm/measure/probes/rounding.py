"""The rounding of tf32, fp16 and bf16: emulated where the hardware lacks it, and varied to give several samples."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gm.key import Precision
from gm.run.modes import Mode, mapped, operator_name, setting, without_fused_transformer
from gm.tensors.kinds import SIXTEEN_BITS

MANTISSA_BITS: dict[Precision, int] = {"fp32": 23, "tf32": 10, "fp16": 10, "bf16": 7}

# The operators that tensor cores run, with the places of their two factors. Composite ones such as `linear` arrive
# whole only under inference mode.
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "matmul", "linear"), (0, 1)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"), (1, 2)),
    **dict.fromkeys(("convolution", "_convolution", "conv1d", "conv2d", "conv3d", "deform_conv2d"), (0, 1)),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "_cudnn_rnn"), (0, 1)),
    "convolution_backward": (0, 1, 2),
}
_ATTENTION = "scaled_dot_product"


class Rounding(Mode):
    """Rounds the factors of products to `bits`, or only shakes them by that much if the hardware rounds them itself.

    Sample 0 rounds to nearest. Every other sample first moves each first factor by up to half a step, so that its
    rounding errors are new ones: one sample alone can be small by luck.
    """

    def __init__(
        self, bits: int, sample: int, *, factors: bool = False, results: bool = False, only_16_bits: bool = False
    ) -> None:
        super().__init__()
        self._only_16_bits = only_16_bits
        self._bits, self._sample, self._factors, self._results = bits, sample, factors, results
        self._generators: dict[torch.device, torch.Generator] = {}
        self._has_onednn = torch.backends.mkldnn.enabled

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """oneDNN's RNNs and the fused transformer would hide their products."""
        with setting(torch.backends.mkldnn, "enabled", False), without_fused_transformer(), self:
            yield

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = operator_name(operator)
        places = (0, 1, 2) if _ATTENTION in name else _PRODUCTS.get(name)
        if places and args[places[0]].is_floating_point() and not operator._schema.is_mutable:
            result = self._product(operator, list(args), kwargs, places)
        else:
            try:
                result = operator(*args, **kwargs)
            except RuntimeError as error:
                if "not implemented for" not in str(error) or operator._schema.is_mutable:
                    raise
                result = _in_float32(operator, args, kwargs)
        is_fresh = all(returned.alias_info is None for returned in operator._schema.returns)
        return mapped(self._rounded, result) if self._results and is_fresh else result

    def _product(self, operator: Any, args: list[Any], kwargs: dict[str, Any], places: tuple[int, ...]) -> Any:
        first = args[places[0]]
        if self._sample and (first.dtype in SIXTEEN_BITS or not self._only_16_bits):
            args[places[0]] = self._shaken(first)
        for place in places if self._factors else ():
            args[place] = mapped(self._rounded, args[place])
        with setting(torch.backends.mkldnn, "enabled", self._has_onednn):
            if first.device.type == "cpu" and first.dtype in SIXTEEN_BITS:
                return _in_float32(operator, args, kwargs)
            return operator(*args, **kwargs)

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


def _in_float32(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """16-bit operands, float32 sums and a 16-bit result: what tensor cores do, and fast on any CPU."""
    seen: list[torch.dtype] = []

    def widen(value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype in SIXTEEN_BITS:
            seen.append(value.dtype)
            return value.float()
        return value

    def narrow(value: Any) -> Any:
        return value.to(seen[0]) if seen and isinstance(value, Tensor) and value.dtype == torch.float32 else value

    result = operator(*mapped(widen, args), **mapped(widen, kwargs))
    if (
        _ATTENTION in operator_name(operator)
        and "backward" not in operator_name(operator)
        and isinstance(result, tuple)
    ):
        return (narrow(result[0]), *result[1:])  # its log-sum-exp is float32 at every precision
    return mapped(narrow, result)
