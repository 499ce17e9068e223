"""Which runs at a call: the kernel, or its formula."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gm.errors import UsageError
from gm.run.blame import brief, is_theirs, theirs
from gm.run.kernels.arguments import named_tensors
from gm.run.kernels.declared import SWITCH, Function, Kernel
from gm.run.kernels.nodes import Edges
from gm.run.settings import setting
from gm.tensors.tree import tensors_in

_LAPTOPS = ("cpu", "mps")  # kinds of device. On any other, a kernel that raises is at fault


@dataclass
class KernelCall:
    kernel: Kernel
    function: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    module: str | None = None
    aside: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext  # for gm's own code, at any later time
    nodes: list[Any] = field(default_factory=list)  # after the call: autograd's, which make up its backward pass

    def run(self) -> Any:
        edges = Edges(self.tensors())
        result = theirs(self.function, *self.args, **self.kwargs)
        result = result if self.kernel.parameters is None else None
        self.nodes = edges.nodes_behind([*tensors_in(result), *edges.rewritten().values()])
        return result

    def tensors(self) -> dict[str, Tensor]:
        return named_tensors(self.kernel.arguments(self.args, self.kwargs))


@dataclass
class Kernels:
    """What the passes of one model have learnt of its kernels."""

    home: str  # the kind of device that is being checked
    are_trusted: bool = True  # formulas: a pass with twins runs them also where the kernel does run
    ran: set[str] = field(default_factory=set)  # these two are of the passes since they were last emptied
    stood_in: dict[str, str] = field(default_factory=dict)  # with the reason
    _obstacles: dict[Hashable, str | None] = field(default_factory=dict)
    _tried: set[Hashable] = field(default_factory=set)  # the calls that have raised, with their shapes
    _are_off: bool = False

    def by_formulas(self) -> AbstractContextManager[None]:
        """No kernel runs in the passes that are made inside."""
        return setting(self, "_are_off", True)

    @property
    def have_run(self) -> bool:
        return None in self._obstacles.values()

    def router(self, device: str, *, has_twins: bool = False) -> Router:
        return Router(self, device, has_twins)


class Router:
    """Of one pass. A stream sets `proceed`, to show its interceptors the calls, and `is_aside`."""

    def __init__(self, kernels: Kernels, device: str, has_twins: bool) -> None:
        self._kernels, self._device, self._has_twins = kernels, device, has_twins
        self._running: list[Kernel] = []
        self._formulas: list[Kernel] = []
        self._backward = 0  # nodes of kernels that are running
        self.proceed: Callable[[KernelCall], Any] = lambda call: theirs(call.function, *call.args, **call.kwargs)
        self.is_aside: Callable[[], bool] = lambda: False

    @property
    def is_in_a_kernel(self) -> bool:
        return bool(self._running or self._backward)

    def __call__(self, kernel: Kernel, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_aside() or kernel in self._running:  # an operator's call comes by again from the dispatcher
            return theirs(function, *args, **kwargs)
        if kernel in self._formulas:
            raise UsageError(f"The formula of {kernel.name} calls that kernel. Write it in plain torch code.")
        kernels, tensors = self._kernels, list(tensors_in((args, kwargs), 2))
        if kernels._are_off or (self._has_twins and kernels.are_trusted):
            return self.by_formula(kernel, args, kwargs)
        kind = kernel, self._device, frozenset(each.dtype for each in tensors)
        obstacle, shapes = kernels._obstacles.get(kind), tuple(each.shape for each in tensors if not each.is_nested)
        if self._device != kernels.home:  # a GPU's kernel may crash the process if it is given a CPU's memory
            kernels._obstacles[kind] = f"it is checked on the {kernels.home} device"
        elif obstacle is None or (kind, shapes) not in kernels._tried:
            try:
                result = self._really(KernelCall(kernel, function, args, kwargs), kind)
            except Exception as error:
                has_run = obstacle is None and kind in kernels._obstacles
                if has_run or self._device not in _LAPTOPS or not is_theirs(error):
                    raise
                kernels._obstacles[kind] = obstacle or brief(error)
                kernels._tried.add((kind, shapes))
            else:
                if obstacle:
                    raise UsageError(f"{kernel.name} runs here, and yet an earlier call of it raised {obstacle}")
                return result
        kernels.stood_in[kernel.name] = kernels._obstacles[kind] or ""
        SWITCH.absent.add(kernel.name)
        return self.by_formula(kernel, args, kwargs)

    def _really(self, call: KernelCall, kind: Hashable) -> Any:
        self._running.append(call.kernel)
        try:
            result = self.proceed(call)
        finally:
            self._running.pop()
        for node in call.nodes:
            node.register_prehook(lambda _: self._count(1))
            node.register_hook(lambda *_: self._count(-1))
        self._kernels._obstacles[kind] = None
        self._kernels.ran.add(call.kernel.name)
        SWITCH.absent.discard(call.kernel.name)
        return result

    def _count(self, change: int) -> None:
        self._backward += change

    def by_formula(self, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._formulas.append(kernel)
        try:
            return kernel.by_formula(args, kwargs)
        finally:
            self._formulas.pop()


def formulas_only() -> Router:
    return Kernels("").router("", has_twins=True)
