"""Setting an attribute, or one of torch's switches, for a while."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def setting(owner: Any, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    with _unfrozen():
        setattr(owner, name, value)
    try:
        yield
    finally:
        with _unfrozen():
            setattr(owner, name, before)


@contextlib.contextmanager
def by_default(dtype: torch.dtype | None) -> Iterator[None]:
    """Set the dtype of the tensors that are made without one. None leaves it as it is."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype or before)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextlib.contextmanager
def without_fused_transformer() -> Iterator[None]:
    """Before torch 2.2 there is no switch, but any function mode makes torch leave the fused path."""
    if not hasattr(torch.backends, "mha"):
        with torch.overrides.BaseTorchFunctionMode():
            yield
        return
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def plain_attention() -> contextlib.AbstractContextManager[Any]:
    """Attention without its fused kernels."""
    if not hasattr(torch.nn.functional, "scaled_dot_product_attention"):
        return contextlib.nullcontext()
    if importlib.util.find_spec("torch.nn.attention") is None:  # before torch 2.3
        return torch.backends.cuda.sdp_kernel(enable_flash=False, enable_mem_efficient=False)
    from torch.nn.attention import SDPBackend, sdpa_kernel

    return sdpa_kernel(SDPBackend.MATH)


def _unfrozen() -> contextlib.AbstractContextManager[None]:
    """Importing torch's test utilities freezes its flags against changes that are not undone. gm undoes its own."""
    return getattr(torch.backends, "__allow_nonbracketed_mutation")()
