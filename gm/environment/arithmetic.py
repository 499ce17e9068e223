"""What a device really computes in, found by trying. Its libraries obey variables that torch does not show."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from gm.environment.tf32 import switched
from gm.errors import UsageError
from gm.key import Precision

_Found = TypeVar("_Found")
_Product = Callable[[float, torch.device], Tensor]  # of one operand that is full of this value, and one of ones
# Added to 1, each is kept by its format and lost by the next: they have 23, 10 and 7 bits of mantissa.
_KEPT: dict[Precision, float] = {"fp32": 2**-12, "tf32": 2**-9, "bf16": 2**-5}
_OVERRIDES = (
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "HIPBLASLT_OVERRIDE_COMPUTE_TYPE_XF32",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "DNNL_DEFAULT_FPMATH_MODE",
)


def of_matmul(device: torch.device, asked: str) -> Precision:
    """What float32 matrices are multiplied in after `torch.set_float32_matmul_precision(asked)`."""
    return _precision(_matmul, device, False, asked, _libraries_on())


def of_convolution(device: torch.device, *, cudnn_tf32: bool) -> Precision:
    return _precision(_convolution, device, cudnn_tf32, "highest", _libraries_on())


def has_tf32(device: torch.device) -> bool:
    return of_matmul(device, "high") == "tf32"


def require_float32(device: torch.device) -> None:
    """Every limit and every deep check rests on true float32, so without it no precision can be checked."""
    found = {"matrix products": of_matmul(device, "highest"), "convolutions": of_convolution(device, cudnn_tf32=False)}
    for what, precision in found.items():
        if precision != "fp32":
            names = " and ".join(name for name in _OVERRIDES if os.environ.get(name, "0") != "0")
            raise UsageError(
                f"On {device}, float32 {what} run in {precision} even with torch's flags off, so gm cannot check "
                f"anything there. Unset {names or 'the variable or the library setting that forces this'}."
            )


@functools.cache
def has_autocast(device: torch.device, dtype: torch.dtype) -> bool:
    """Where torch lacks it, it warns and goes on in float32."""

    def attempt() -> bool:
        ones = _full(1, device, 2, 2)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                with torch.autocast(device.type, dtype=dtype):
                    return torch.mm(ones, ones).dtype == dtype
            except RuntimeError:
                return False

    return _apart(attempt)


@functools.cache
def _precision(product: _Product, device: torch.device, cudnn: bool, matmul: str, _: object) -> Precision:
    """By the smallest change of an operand that shows. A kernel that is wrong or raises is left to the checks."""

    def attempt() -> Precision:
        try:
            plain = product(1, device)
            return next((name for name, bit in _KEPT.items() if not product(1 + bit, device).equal(plain)), "fp32")
        except RuntimeError as error:
            if "out of memory" in str(error):
                raise UsageError(f"{device} has no memory left. Free some, or choose another device.") from error
            return "fp32"

    with switched(cudnn, matmul):
        return _apart(attempt)


def _matmul(value: float, device: torch.device) -> Tensor:
    size = 64 if device.type == "cpu" else 256  # libraries keep small products in float32, oneDNN those up to 16
    return torch.mm(_full(value, device, size, size), _full(1, device, size, size))


def _convolution(value: float, device: torch.device) -> Tensor:
    size = 16 if device.type == "cpu" else 64  # as for `_matmul`; torch gives oneDNN no batch of one
    return torch.conv2d(_full(value, device, 2, size, size, size), _full(1, device, size, size, 3, 3))


def _full(value: float, device: torch.device, *shape: int) -> Tensor:
    return torch.full(shape, value, dtype=torch.float32, device=device)


def _libraries_on() -> tuple[bool, bool]:
    return torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()


def _apart(attempt: Callable[[], _Found]) -> _Found:
    """A new thread has none of the caller's autocast, and none of the modes that watch a pass."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(attempt).result()
