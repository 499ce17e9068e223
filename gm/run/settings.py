"""Setting one of torch's switches for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from gm.environment.flags import unfrozen


@contextlib.contextmanager
def setting(owner: Any, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    with unfrozen():
        setattr(owner, name, value)
    try:
        yield
    finally:
        with unfrozen():
            setattr(owner, name, before)


@contextlib.contextmanager
def without_fused_transformer() -> Iterator[None]:
    """Before torch 2.2 there is no switch, but any function mode makes torch leave the fused path."""
    if not hasattr(torch.backends, "mha"):
        with _Passing():
            yield
        return
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


class _Passing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))
