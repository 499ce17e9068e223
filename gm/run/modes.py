"""Looking at, and changing, the operators that a model calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gm.environment.flags import STRICT, Flags
from gm.tensors.kinds import SIXTEEN_BITS

_TRANSFERS = ("_to_copy", "to", "copy_", "detach", "alias")
_LOOKUPS = ("clone", "embedding", "index", "index_select", "gather", "cat", "stack", "_unsafe_view")


class Mode(TorchDispatchMode):
    """A dispatch mode with a plain method to override."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # probes run eagerly, and torch's own guard would import dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class Watch(Mode):
    """Notes where and in which dtypes the model computes."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.device_types: set[str] = set()
        self.dtypes: set[torch.dtype] = set()
        self.rounds_to: set[torch.dtype] = set()  # 16-bit dtypes; storing or widening such a tensor rounds nothing
        self.computes_in_16_bits = False
        self.sets_tf32 = False

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        for tensor in tensors_in(result):
            self.dtypes.add(tensor.dtype)
            if operator_name(operator) not in _TRANSFERS:
                self.device_types.add(tensor.device.type)
            if tensor.dtype in SIXTEEN_BITS:
                self._note_16_bits(operator, args, tensor.dtype)
        if any(word in operator_name(operator) for word in ("conv", "mm", "rnn", "linear")):
            flags = Flags.current(self._device)
            self.sets_tf32 |= (flags.cudnn_tf32, flags.matmul) != (STRICT.cudnn_tf32, STRICT.matmul)
        return result

    def _note_16_bits(self, operator: Any, args: Any, dtype: torch.dtype) -> None:
        if operator_name(operator) in _TRANSFERS:
            if any(tensor.is_floating_point() and tensor.dtype != dtype for tensor in tensors_in(args)):
                self.rounds_to.add(dtype)
        elif operator_name(operator) not in _LOOKUPS and not _is_view(operator):
            self.rounds_to.add(dtype)
            self.computes_in_16_bits = True


def operator_name(operator: Any) -> str:
    return str(operator.overloadpacket.__name__)


def _is_view(operator: Any) -> bool:
    return not operator._schema.is_mutable and any(found.alias_info for found in operator._schema.returns)


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """An operator's arguments or results, with each leaf changed."""
    if isinstance(value, dict):
        return {name: mapped(change, item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(change, item) for item in value)
    return change(value)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


@contextlib.contextmanager
def setting(owner: Any, name: str, value: object) -> Iterator[None]:
    """Set one of torch's switches for a while."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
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
