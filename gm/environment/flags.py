"""torch's precision flags: reading them, setting them for a run, and putting them back.

torch has two interfaces to them. Once the newer one has been used, reading the older one can raise.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gm.environment.detect import has_tf32
from gm.errors import UsageError
from gm.key import Precision

AUTOCAST_DTYPES: dict[Precision, torch.dtype] = {"fp16": torch.float16, "bf16": torch.bfloat16}
_OWNERS = (
    "",
    "cudnn",
    "mkldnn",
    "cuda.matmul",
    "cudnn.conv",
    "cudnn.rnn",
    "mkldnn.matmul",
    "mkldnn.conv",
    "mkldnn.rnn",
)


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
        """The flags as they are now, less those that mean nothing on this device."""
        autocast = autocast_dtype(device.type)
        if has_tf32(device):
            return cls(_cudnn_tf32(), _matmul(), autocast)
        return cls(False, "medium" if device.type == "cpu" and _matmul() == "medium" else "highest", autocast)

    @property
    def precision(self) -> Precision:
        if self.autocast is not None:
            return "fp16" if self.autocast == torch.float16 else "bf16"
        return (
            "bf16"
            if self.matmul == "medium" and not torch.cuda.is_available()
            else "tf32"
            if self != STRICT
            else "fp32"
        )


STRICT = Flags()


@contextlib.contextmanager
def float32_flags(flags: Flags) -> Iterator[None]:
    """Set the TF32 flags. On the way out, also undo whatever the code inside set."""
    with flags_restored():
        _set(flags.cudnn_tf32, flags.matmul)
        for name, owner in _new_owners().items():  # a wider setting of the newer interface would still win
            on = flags.cudnn_tf32 if name.startswith("cudnn.") else flags.matmul != "highest" and "matmul" in name
            if "." in name and not on and owner.fp32_precision not in ("none", "ieee"):
                _set_new(owner, "ieee")
        if flags.matmul == "highest" and _matmul() != "highest":
            raise UsageError("TF32 cannot be switched off here. Unset TORCH_ALLOW_TF32_CUBLAS_OVERRIDE.")
        yield


@contextlib.contextmanager
def flags_restored() -> Iterator[None]:
    cudnn, matmul = _cudnn_tf32(), _matmul()
    saved = [(owner, owner.fp32_precision) for owner in _new_owners().values()]
    with contextlib.suppress(RuntimeError):
        cudnn = torch.backends.cudnn.allow_tf32
    with contextlib.suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    try:
        yield
    finally:
        _set(cudnn, matmul)
        for owner, value in saved:
            for attempt in ("none", value):  # inherit from the wider setting where that gives the same
                if owner.fp32_precision != value:
                    _set_new(owner, attempt)


@contextlib.contextmanager
def autocast(device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    """Without a dtype, switch off an autocast that the caller is in. No cast is cached: probes change weights."""
    if dtype is None and autocast_dtype(device.type) is None:
        yield
        return
    with torch.autocast(device.type, dtype=dtype, enabled=dtype is not None, cache_enabled=False):
        yield


def unfrozen() -> contextlib.AbstractContextManager[None]:
    """Importing torch's test utilities freezes its flags against changes that are not undone. gm undoes its own."""
    return getattr(torch.backends, "__allow_nonbracketed_mutation")()


def _set(cudnn_tf32: bool, matmul: str) -> None:
    with warnings.catch_warnings(), unfrozen():
        warnings.simplefilter("ignore")  # torch 2.9 deprecates the older interface, which its own code still reads
        torch.backends.cudnn.allow_tf32 = cudnn_tf32
        torch.set_float32_matmul_precision(matmul)


def _set_new(owner: Any, value: str) -> None:
    with unfrozen():
        owner.fp32_precision = value


@functools.cache
def _new_owners() -> dict[str, Any]:
    """The objects that have an `fp32_precision`, widest first. There are none before torch 2.9."""
    if not hasattr(torch.backends, "fp32_precision"):
        return {}
    return {name: functools.reduce(getattr, filter(None, name.split(".")), torch.backends) for name in _OWNERS}


def _cudnn_tf32() -> bool:
    owners = _new_owners()
    if not owners:
        return torch.backends.cudnn.allow_tf32
    return "tf32" in (owners["cudnn.conv"].fp32_precision, owners["cudnn.rnn"].fp32_precision)


def _matmul() -> str:
    owners = _new_owners()
    if not owners:
        asked = torch.get_float32_matmul_precision()
        return "high" if asked == "highest" and torch.backends.cuda.matmul.allow_tf32 else asked
    if owners["mkldnn.matmul"].fp32_precision == "bf16":
        return "medium"
    return "high" if owners["cuda.matmul"].fp32_precision == "tf32" else "highest"


def autocast_dtype(kind: str) -> torch.dtype | None:
    if hasattr(torch, "get_autocast_dtype"):
        with contextlib.suppress(RuntimeError):  # raised for a device that has no autocast
            return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    elif kind == "cpu" and torch.is_autocast_cpu_enabled():
        return torch.get_autocast_cpu_dtype()
    elif kind == "cuda" and torch.is_autocast_enabled():
        return torch.get_autocast_gpu_dtype()
    return None
