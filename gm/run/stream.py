"""The one stream of a pass's operator and module calls, which probes and deep checks intercept.

Modules are followed through `Module.__call__` and not by hooks, since a hook takes torch off its fused paths, and a
module's own hooks are part of what it computes.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gm.run.blame import is_theirs, theirs
from gm.run.collectives import finished
from gm.run.dispatch import Dispatch, unobserved, unwatched
from gm.run.entering import is_composite, may_be_composite, run_higher_order, run_kernel, with_causal_bias
from gm.run.graphs import Graphs
from gm.run.kernels.declared import routed
from gm.run.kernels.nodes import next_autograd_node, running_autograd_node
from gm.run.kernels.routing import KernelCall, Kernels, Router
from gm.run.model_parts import ModelParts
from gm.run.operators import Call, Operator, operator_of
from gm.run.settings import setting
from gm.tensors.kinds import has_memory, holds_values, is_narrow
from gm.tensors.storages import ByStorage

Proceed = Callable[[Call], Any]
Launch = Callable[[KernelCall], Any]
_FAKE = getattr(getattr(torch._C, "_TorchDispatchModeKey", None), "FAKE", None)
_TRANSFORM = getattr(getattr(torch._C, "_functorch", None), "peek_interpreter_stack", None)
_FROM_NUMBERS = ((torch, "tensor", 0), (torch, "as_tensor", 0), (Tensor, "new_tensor", 1))  # with the numbers' place


class Crossing(NamedTuple):
    """The moment at which a module is entered or left."""

    name: str
    module: nn.Module
    leaving: bool
    caller: str | None

    @property
    def owner(self) -> str | None:
        """The module whose code has made what crosses."""
        return self.name if self.leaving else self.caller


class Values:
    """The values behind the model's tensors. In a real pass those are the tensors themselves."""

    def of(self, tensor: Tensor) -> Tensor:
        return tensor

    def final(self, value: Any) -> Any:
        """A whole result, with those values in place of its tensors."""
        return value

    def assign(self, tensor: Tensor, value: Tensor) -> None:
        """Give a tensor other values, unknown to autograd."""
        tensor.data.copy_(value.detach())


class Interceptor:
    """Sees, and may change, what a pass does. What it computes itself is not part of the stream.

    Nor are plain views, which are half of all calls and compute nothing.
    """

    values = Values()  # each pass sets its own
    is_outermost = False  # it sees the model's own tensors, and not their twins, wherever it is listed

    def on_rank(self, rank: int) -> Interceptor | None:
        """What stands for it on one of a script's ranks. gm gets back what the first has found."""
        return self

    def join(self, other: Any) -> None:
        """Add what another rank has found."""

    def settings(self) -> AbstractContextManager[Any]:
        """What has to hold during the pass."""
        return contextlib.nullcontext()

    def wants(self, operator: Operator) -> bool:
        """False for one whose calls it would only pass on. It is asked once. A call that reads bits goes to all."""
        return True

    def operator(self, call: Call, proceed: Proceed) -> Any:
        return proceed(call)

    def kernel(self, call: KernelCall, proceed: Launch) -> Any:
        """A real call of a kernel that has a formula. The operators inside it are part of the stream too."""
        return proceed(call)

    def escape(self, tensor: Tensor, module: str | None, *, is_copy: bool) -> Tensor:
        """A tensor goes to Python as a list, which is a copy, or to another library. The result goes in its place."""
        return tensor

    def numbers(self, tensor: Tensor, given: Any) -> None:
        """A tensor has been made of Python's numbers, which are rounded before any operator sees them."""

    def module(self, crossing: Crossing, value: Any) -> Any:
        """`value` is `(args, kwargs)` or the output, and the module or its caller goes on with what is returned."""
        return value

    def returned(self, value: Any) -> None:
        """The output of an outermost module, once all interceptors have seen it."""

    def given(self, inputs: Mapping[str, Tensor]) -> None:
        """The pass's own copies of the inputs, by path, before it starts."""

    def appear(self, tensors: Sequence[Tensor]) -> None:
        """Those of a model that the pass itself has made, before its first call."""

    def result(self, value: Any) -> None:
        """What the model returned, before any backward pass."""

    def gradients(self, found: Mapping[str, Tensor]) -> None:
        """What `backward=True` has given, by the name of the parameter or input."""


class Stream:
    """The first interceptor is the nearest to the model, and the last the nearest to the kernels."""

    def __init__(
        self,
        parts: ModelParts,
        interceptors: Sequence[Interceptor],
        on_call: Callable[[], None] | None = None,
        router: Router | None = None,
    ) -> None:
        """`on_call` is told when an outermost module has returned. Without a `router`, every kernel is just called."""
        self._parts, self._on_call, self._router = parts, on_call, router or Kernels("").router("")
        self._interceptors = sorted(interceptors, key=lambda each: not each.is_outermost)
        self.values = next((each for each in interceptors if isinstance(each, Values)), Values())
        self._stack: list[str] = []
        self._is_aside = False
        self._bits = ByStorage[bool]()  # floating-point memory that the model has viewed as integers
        self._fault: Exception | None = None  # an error of gm's own, which the model may have caught
        self._first_nodes: list[int] = []  # autograd numbers its nodes; from each of these on, they belong to
        self._node_owners: list[str | None] = []  # this module

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for interceptor in self._interceptors:
                interceptor.values = self.values
                stack.callback(vars(interceptor).pop, "values", None)  # or it would keep the twins alive
                stack.enter_context(interceptor.settings())
            stack.enter_context(routed(self._router))
            if self._interceptors:
                stack.enter_context(setting(nn.Module, "__call__", self._module_call(nn.Module.__call__)))
                graphs = Graphs(Dispatch, lambda: self._is_aside, has_twins=type(self.values) is not Values)
                stack.enter_context(graphs.interpreted())
                self._router.proceed, self._router.is_aside = self._kernel_call(graphs), lambda: self._is_aside
            for name in ("numpy", "__dlpack__", "tolist") if self._listeners("escape") else ():
                stack.enter_context(setting(Tensor, name, self._escape(getattr(Tensor, name), name == "tolist")))
            for owner, name, place in _FROM_NUMBERS if self._listeners("numbers") else ():
                stack.enter_context(setting(owner, name, self._from_numbers(getattr(owner, name), place)))
            if self._listeners("operator"):
                stack.enter_context(with_causal_bias())
                stack.enter_context(self._mode())
            try:
                yield
            finally:
                if self._fault:
                    raise self._fault

    def start(self, inputs: Mapping[str, Tensor]) -> None:
        for listener in self._listeners("given"):
            listener(inputs)

    def finish(self, value: Any) -> None:
        with unwatched():
            for interceptor in self._interceptors:
                self._aside(interceptor.result, value)

    def finish_backward(self, gradients: Mapping[str, Tensor]) -> None:
        with unwatched():
            for listener in self._listeners("gradients"):
                self._aside(listener, gradients)

    def _listeners(self, method: str) -> list[Any]:
        own = getattr(Interceptor, method)
        return [getattr(each, method) for each in self._interceptors if getattr(type(each), method) is not own]

    def _aside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call gm's own code, whose operators are no part of the pass."""
        before, self._is_aside = self._is_aside, True
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if self._fault is None and not is_theirs(error):
                self._fault = error
            raise
        finally:
            self._is_aside = before

    @contextlib.contextmanager
    def _stepping_aside(self) -> Iterator[None]:
        with setting(self, "_is_aside", True), unwatched():
            yield

    def _kernel_call(self, graphs: Graphs) -> Launch:
        def launch(call: KernelCall) -> Any:
            with setting(self, "_is_aside", False):
                return graphs.launch(call)

        chain: Launch = launch
        for listener in reversed(self._listeners("kernel")):
            chain = functools.partial(listener, proceed=chain)

        def follow(call: KernelCall) -> Any:
            call.module = self._stack[-1] if self._stack else self._running_module()  # a checkpoint calls it again
            call.aside = self._stepping_aside
            return self._aside(chain, call)

        return follow

    def _chain(self, operator: Operator, *, to_all: bool = False) -> Proceed:
        chain: Proceed = _run_to_its_end if operator.kind == "collective" else Call.run
        for listener in reversed(self._listeners("operator")):
            if to_all or listener.__self__.wants(operator):
                chain = _linked(listener, chain)
        return chain

    def _mode(self) -> Dispatch:
        routes: dict[int, _Route] = {}  # by the identity of the overload, which is quicker than its hash

        def route_of(overload: Any) -> _Route:
            operator = operator_of(overload)
            chains = self._chain(operator), self._chain(operator, to_all=True)
            return routes.setdefault(id(overload), _Route(overload, operator, may_be_composite(operator), *chains))

        def enter(call: Call) -> Any:
            with setting(self, "_is_aside", False), Dispatch(dispatch):
                return run_kernel(call)

        def dispatch(overload: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if self._is_aside:
                return overload(*args, **kwargs)
            if _FAKE is not None and torch._C._get_dispatch_mode(_FAKE) is not None:
                return theirs(overload, *args, **kwargs)  # a DTensor works out the shapes of its results so
            if (route := routes.get(id(overload))) is None and not isinstance(overload, torch._ops.OpOverload):
                with Dispatch(dispatch):
                    return run_higher_order(overload, args, kwargs)
            _, operator, is_made_of_others, chain, whole_chain = route or route_of(overload)
            if types and operator.kind != "random" and not all(map(holds_values, types)):
                return NotImplemented  # the subclass then calls operators on the tensors that it wraps
            first = args[0] if args and isinstance(args[0], Tensor) else None
            if first is None and operator.name == "detach":  # torch 1 saves a checkpoint's numbers so
                return torch.from_numpy(np.array(args[0]))
            if operator.only_views and not is_made_of_others and first is not None and has_memory(first):
                return theirs(overload, *args, **kwargs)
            call = Call(operator, args, kwargs, self._running_module(), sys._getframe(1).f_back, enter)
            call.in_kernel = self._router.is_in_a_kernel
            if first is not None:
                call.has_gradient, call.is_of_float64 = first.requires_grad, first.dtype is torch.float64
            if is_made_of_others and is_composite(call):
                return enter(call)
            if self._bits or operator.kind == "view":
                self._aside(self._follow_bits, call)
            return self._aside(whole_chain if call.reads_bits else chain, call)

        return Dispatch(dispatch)

    def _follow_bits(self, call: Call) -> None:
        if call.operator.kind != "view":
            whole = (each for each in call.tensors() if not each.is_floating_point())
            call.reads_bits = any(has_memory(each) and self._bits.get(each) for each in whole)
        elif call.operator.name == "view" and isinstance(dtype := call.argument("dtype"), torch.dtype):
            is_read = is_narrow(call.args[0]) and not dtype.is_floating_point and not dtype.is_complex
            if is_read and has_memory(call.args[0]):
                self._bits.set(call.args[0], True)

    def _escape(self, original: Callable[..., Any], is_copy: bool) -> Callable[..., Any]:
        listeners = self._listeners("escape")

        def escape(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
            if not self._is_aside and not _is_transforming():
                with unwatched():
                    for listener in listeners:
                        tensor = self._aside(listener, tensor, self._running_module(), is_copy=is_copy)
            return self._aside(theirs, original, tensor, *args, **kwargs)  # a function mode calls the method again

        return escape

    def _from_numbers(self, original: Callable[..., Tensor], place: int) -> Callable[..., Tensor]:
        listeners = self._listeners("numbers")

        @functools.wraps(original)
        def make(*args: Any, **kwargs: Any) -> Tensor:
            made, given = theirs(original, *args, **kwargs), args[place] if len(args) > place else kwargs.get("data")
            is_rounded = isinstance(given, (int, float, complex, list, tuple)) and is_narrow(made) and has_memory(made)
            for listener in listeners if is_rounded and not self._is_aside else ():
                with unobserved():
                    self._aside(listener, made, given)
            return made

        return make

    def _module_call(self, original: Callable[..., Any]) -> Callable[..., Any]:
        names = {id(module): name for name, module in self._parts.modules().items()}
        listeners, at_the_end = self._listeners("module"), self._listeners("returned")

        def cross(crossing: Crossing, value: Any) -> Any:
            if not listeners or _is_transforming():
                return value
            with unwatched():
                for listener in listeners:
                    value = self._aside(listener, crossing, value)
            return value

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            is_news = id(module) not in names or (not self._stack and self._parts.has_news)
            if is_news and not self._is_aside and (new := self._parts.meet(module)) is not None:
                names.clear()
                names.update({id(each): name for name, each in self._parts.modules().items()})
                with unwatched():
                    for listener in reversed(self._listeners("appear")):
                        self._aside(listener, new)
            name = names.get(id(module))
            if name is None or self._is_aside:
                return theirs(original, module, *args, **kwargs)
            caller = self._stack[-1] if self._stack else None
            args, kwargs = cross(Crossing(name, module, False, caller), (args, kwargs))
            self._stack.append(name)
            self._own_next_nodes(name)
            try:
                output = theirs(original, module, *args, **kwargs)
            finally:
                self._stack.pop()
                self._own_next_nodes(caller)
            if caller is None and self._on_call:
                self._aside(self._on_call)
            output = cross(Crossing(name, module, True, caller), output)
            for listener in at_the_end if caller is None and not _is_transforming() else ():
                with unwatched():
                    self._aside(listener, output)
            return output

        return call

    def _own_next_nodes(self, module: str | None) -> None:
        if (number := next_autograd_node()) is not None:
            self._first_nodes.append(number)
            self._node_owners.append(module)

    def _running_module(self) -> str | None:
        if self._first_nodes and (number := running_autograd_node()) is not None:
            at = bisect.bisect_right(self._first_nodes, number)
            return self._node_owners[at - 1] if at else None
        return self._stack[-1] if self._stack else None


class _Route(NamedTuple):
    overload: Any  # so that no other takes its identity
    operator: Operator
    may_be_composite: bool
    chain: Proceed  # of the interceptors that want it
    whole_chain: Proceed


def _linked(listener: Callable[[Call, Proceed], Any], proceed: Proceed) -> Proceed:
    return lambda call: listener(call, proceed)


def _run_to_its_end(call: Call) -> Any:
    return finished(call, call.run())


def _is_transforming() -> bool:
    """Under `vmap` or `grad` of torch.func, tensors are wrappers whose values cannot be taken out."""
    return _TRANSFORM is not None and _TRANSFORM() is not None
