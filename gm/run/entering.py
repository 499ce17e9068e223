"""Running the inside of an operator as part of the stream, where a dispatch mode would get it whole."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch

from gm.environment.flags import autocast_dtype
from gm.run.blame import Unavailable, theirs
from gm.run.operators import Call, Operator
from gm.run.settings import setting
from gm.tensors.kinds import has_memory

_Key = torch._C.DispatchKey  # type: ignore[attr-defined]
_COMPOSITE = "CompositeImplicitAutograd"
_WRITES_UNSAID = "fsdp.all_gather_copy_in"
_FUSED_LAYER = "aten._transformer_encoder_layer_fwd"  # a CPU takes it under autocast too, which casts inside it


def is_composite(call: Call) -> bool:
    """Of a call that may be. Few arrive whole, but under inference mode."""
    if call.operator.label == _WRITES_UNSAID:
        return True
    if call.operator.label == _FUSED_LAYER:
        with torch.overrides.enable_reentrant_dispatch():
            return _backend(call) == "CPU" and autocast_dtype("cpu") is not None
    return all(map(has_memory, call.tensors())) and not _has_kernel(call.operator.function, _backend(call))


def may_be_composite(operator: Operator) -> bool:
    """Whether torch itself can make it of other operators."""
    return operator.label in (_WRITES_UNSAID, _FUSED_LAYER) or _has_kernel(operator.function, _COMPOSITE)


def run_kernel(call: Call) -> Any:
    """The kernel that torch would choose, called past the dispatcher, so that only what it calls is dispatched."""
    overload: Any = call.operator.function
    keys = (_backend(call), "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", _COMPOSITE)
    key = next((key for key in keys if _has_kernel(overload, key)), None)
    if key is None:
        raise Unavailable(f"{call.place} has no kernel that gm can enter")
    # torch switches autocast off below a dispatch mode. An operator with a rule of its own has done so anyway.
    is_made_of_others = key == _COMPOSITE or call.operator.label == _FUSED_LAYER
    follows_autocast = is_made_of_others and not _has_kernel(overload, f"Autocast{_backend(call)}")
    with torch.overrides.enable_reentrant_dispatch() if follows_autocast else contextlib.nullcontext():
        return theirs(overload._op_dk, getattr(_Key, key), *call.args, **call.kwargs)


def run_higher_order(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The eager code of an operator that takes functions, such as `cond`. Some assert that no mode is on."""
    kernel = operator.py_kernels.get(_Key.CompositeExplicitAutograd)
    if kernel is None:
        raise Unavailable(f"gm cannot enter the operator {operator.name()}")
    home, check = sys.modules[kernel.__module__], "_get_current_dispatch_mode"
    with setting(home, check, lambda: None) if hasattr(home, check) else contextlib.nullcontext():
        return theirs(kernel, *args, **kwargs)


@contextlib.contextmanager
def with_causal_bias() -> Iterator[None]:
    """torch cannot build a `CausalBias` under a dispatch mode, so that is left for the while."""
    kind = getattr(sys.modules.get("torch.nn.attention.bias"), "CausalBias", None)
    if kind is None:
        yield
        return
    original = kind.__new__

    def new(*args: Any, **kwargs: Any) -> Tensor:
        with no_dispatch():
            return theirs(original, *args, **kwargs)

    with setting(kind, "__new__", new):
        yield


def _backend(call: Call) -> str:
    return next((tensor.device.type for tensor in call.tensors() if tensor.device.type != "cpu"), "cpu").upper()


@functools.cache
def _has_kernel(overload: Any, key: str) -> bool:
    schema = overload._schema
    name = f"{schema.name}.{schema.overload_name}" if schema.overload_name else schema.name
    is_dispatched = hasattr(_Key, key) and torch._C._dispatch_has_kernel(name)
    return is_dispatched and torch._C._dispatch_has_kernel_for_dispatch_key(name, getattr(_Key, key))
