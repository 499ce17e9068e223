"""The one stream of a pass's operator and module calls, which probes and deep checks intercept.

Modules are followed through `Module.__call__` and not by hooks, since a hook takes torch off its fused paths, and a
module's own hooks are part of what it computes.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode_temporarily

from gm.environment.flags import autocast, autocast_dtype
from gm.run.model_parts import ModelParts
from gm.run.operators import ATTENTION, Call, attention_operator, operator_of
from gm.run.settings import setting

Proceed = Callable[[Call], Any]


@dataclass(frozen=True)
class Crossing:
    """The moment at which a module is entered or left."""

    name: str
    module: nn.Module
    leaving: bool
    caller: str | None


class Interceptor:
    """Sees, and may change, what a pass does. What it computes itself is not part of the stream."""

    def settings(self) -> AbstractContextManager[Any]:
        """What has to hold during the pass."""
        return contextlib.nullcontext()

    def operator(self, call: Call, proceed: Proceed) -> Any:
        return proceed(call)

    def attention(self, call: Call, proceed: Proceed) -> Any:
        """A whole call of `scaled_dot_product_attention`, above autograd. Its kernels follow as operators."""
        return proceed(call)

    def module(self, crossing: Crossing, value: Any) -> Any:
        """`value` is `(args, kwargs)` or the output, and the module or its caller goes on with what is returned."""
        return value

    def result(self, value: Any) -> None:
        """What the model returned, before any backward pass."""


class Stream:
    """The first interceptor is the nearest to the model, and the last the nearest to the kernels."""

    def __init__(self, parts: ModelParts, interceptors: Sequence[Interceptor]) -> None:
        self._parts, self._interceptors = parts, interceptors
        self._stack: list[str] = []
        self._is_aside = self._within_attention = False
        self._first_nodes: list[int] = []  # autograd numbers its nodes; from each of these on, they belong to
        self._node_owners: list[str | None] = []  # this module

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for interceptor in self._interceptors:
                stack.enter_context(interceptor.settings())
            if self._interceptors:
                stack.enter_context(setting(nn.Module, "__call__", self._module_call(nn.Module.__call__)))
            if self._listeners("attention") and (original := getattr(nn.functional, ATTENTION, None)):
                stack.enter_context(setting(nn.functional, ATTENTION, self._attention_call(original)))
            if self._listeners("operator"):
                stack.enter_context(Dispatch(self._operator_call()))
            yield

    def finish(self, value: Any) -> None:
        with self._aside(), _unwatched():
            for interceptor in self._interceptors:
                interceptor.result(value)

    def _listeners(self, method: str) -> list[Any]:
        own = getattr(Interceptor, method)
        return [getattr(each, method) for each in self._interceptors if getattr(type(each), method) is not own]

    def _chain(self, method: str, last: Proceed) -> Proceed:
        for listener in reversed(self._listeners(method)):
            last = functools.partial(listener, proceed=last)
        return last

    @contextlib.contextmanager
    def _aside(self, is_aside: bool = True) -> Iterator[None]:
        before, self._is_aside = self._is_aside, is_aside
        try:
            yield
        finally:
            self._is_aside = before

    def _operator_call(self) -> Callable[..., Any]:
        chain = self._chain("operator", Call.run)

        def dispatch(overload: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if self._is_aside:
                return overload(*args, **kwargs)
            module, frame = self._running_module(), sys._getframe(1).f_back
            return chain(Call(operator_of(overload), args, kwargs, module, frame, self._within_attention))

        return dispatch

    def _attention_call(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def kernels(call: Call) -> Any:
            with self._aside(False), setting(self, "_within_attention", True):
                return call.run()

        chain, operator = self._chain("attention", kernels), attention_operator(original)

        def attention(*args: Any, **kwargs: Any) -> Any:
            call = Call(operator, args, kwargs, self._running_module(), sys._getframe(1))
            if self._is_aside:
                return call.run()
            device = call.argument("query").device
            if dtype := autocast_dtype(device.type):  # interceptors see what the kernel will be given
                call = call.map(functools.partial(_as_autocast_gives, dtype))
            with self._aside(), autocast(device, None):
                return chain(call)

        return attention

    def _module_call(self, original: Callable[..., Any]) -> Callable[..., Any]:
        names = {id(module): name for name, module in self._parts.modules().items()}
        listeners = self._listeners("module")

        def cross(crossing: Crossing, value: Any) -> Any:
            if not listeners:
                return value
            with self._aside(), _unwatched():
                for listener in listeners:
                    value = listener(crossing, value)
            return value

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            name = names.get(id(module))
            if name is None or self._is_aside:
                return original(module, *args, **kwargs)
            caller = self._stack[-1] if self._stack else None
            args, kwargs = cross(Crossing(name, module, False, caller), (args, kwargs))
            self._stack.append(name)
            self._own_next_nodes(name)
            try:
                output = original(module, *args, **kwargs)
            finally:
                self._stack.pop()
                self._own_next_nodes(caller)
            return cross(Crossing(name, module, True, caller), output)

        return call

    def _own_next_nodes(self, module: str | None) -> None:
        if _NUMBERS_NODES and torch.is_grad_enabled():
            self._first_nodes.append(torch._C._autograd._get_sequence_nr())
            self._node_owners.append(module)

    def _running_module(self) -> str | None:
        if self._first_nodes and (node := torch._C._current_autograd_node()) is not None:
            at = bisect.bisect_right(self._first_nodes, node._sequence_nr())
            return self._node_owners[at - 1] if at else None
        return self._stack[-1] if self._stack else None


_NUMBERS_NODES = hasattr(torch._C, "_current_autograd_node") and hasattr(torch._C._autograd, "_get_sequence_nr")


class Dispatch(TorchDispatchMode):
    def __init__(self, dispatch: Callable[..., Any]) -> None:
        super().__init__()
        self._dispatch = dispatch

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # intercepted passes run eagerly, and torch's own guard would import dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._dispatch(func, args, kwargs or {})


def _unwatched() -> AbstractContextManager[Any]:
    """Leave the dispatch mode for a while. On small tensors, going through it takes longer than an operator does."""
    return _pop_mode_temporarily() if isinstance(_get_current_dispatch_mode(), Dispatch) else contextlib.nullcontext()


def _as_autocast_gives(dtype: torch.dtype, value: Any) -> Any:
    is_eligible = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
    return value.to(dtype) if is_eligible else value
