"""The flags that give a run its precision: what they are now, and setting them for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from gm.environment import arithmetic, tf32
from gm.key import Precision

AUTOCAST_DTYPES: dict[Precision, torch.dtype] = {"fp16": torch.float16, "bf16": torch.bfloat16}
_MATMUL: dict[Precision, str] = {"fp32": "highest", "tf32": "high", "bf16": "medium"}


@dataclass(frozen=True)
class Flags:
    cudnn_tf32: bool = False
    matmul: str = "highest"  # as for torch.set_float32_matmul_precision
    autocast: torch.dtype | None = None

    @classmethod
    def of(cls, precision: Precision) -> Flags:
        return cls(True, "high") if precision == "tf32" else cls(autocast=AUTOCAST_DTYPES.get(precision))

    @classmethod
    def current(cls, device: torch.device) -> Flags:
        """The flags as they are now, by what they really do on this device."""
        arithmetic.require_float32(device)
        cudnn, matmul = device.type == "cuda" and tf32.cudnn_allows_tf32(), tf32.matmul_precision(device)
        return cls(
            cudnn and arithmetic.of_convolution(device, cudnn_tf32=True) != "fp32",
            _MATMUL[arithmetic.of_matmul(device, matmul)],
            autocast_dtype(device.type),
        )

    @property
    def precision(self) -> Precision:
        if self.autocast is not None:
            return "fp16" if self.autocast == torch.float16 else "bf16"
        return "bf16" if self.matmul == "medium" else "fp32" if self == STRICT else "tf32"


STRICT = Flags()


def float32_flags(flags: Flags) -> contextlib.AbstractContextManager[None]:
    """Set the TF32 flags. On the way out, also undo whatever the code inside set."""
    return tf32.switched(flags.cudnn_tf32, flags.matmul)


@contextlib.contextmanager
def autocast(device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    """Without a dtype, switch off an autocast that the caller is in. No cast is cached: probes change weights."""
    if dtype is None and autocast_dtype(device.type) is None:
        yield
        return
    with torch.autocast(device.type, dtype=dtype, enabled=dtype is not None, cache_enabled=False):
        yield


def autocast_dtype(kind: str) -> torch.dtype | None:
    if hasattr(torch, "get_autocast_dtype"):
        with contextlib.suppress(RuntimeError):  # raised for a device that has no autocast
            return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    elif kind == "cpu" and torch.is_autocast_cpu_enabled():
        return torch.get_autocast_cpu_dtype()
    elif kind == "cuda" and torch.is_autocast_enabled():
        return torch.get_autocast_gpu_dtype()
    return None
