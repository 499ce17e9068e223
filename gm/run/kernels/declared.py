"""`gm.reference`, and the ways in which a kernel's calls are diverted to gm for as long as a pass lasts."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import nn

from gm.errors import UsageError
from gm.run.blame import theirs
from gm.run.settings import setting

Function = Callable[..., Any]
Route = Callable[["Kernel", Function, tuple[Any, ...], dict[str, Any]], Any]
_Kernel = TypeVar("_Kernel")
_is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    formula: Function
    parameters: tuple[str, ...] | None = None  # of a Triton launch, whose other keywords are not for the formula

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """By the names that the formula has for them."""
        try:
            signature = inspect.signature(self.formula)
        except ValueError:  # a built-in function may have none
            return {str(place): value for place, value in enumerate(args)} | self._keywords(kwargs)
        try:
            return signature.bind(*args, **self._keywords(kwargs)).arguments
        except TypeError as error:
            given = ", ".join(
                [*(type(value).__name__ for value in args), *(f"{n}=..." for n in self._keywords(kwargs))]
            )
            raise UsageError(
                f"{self.name} was called with ({given}), and its formula takes ({', '.join(signature.parameters)}): "
                f"{error}. Give the formula the parameters that the kernel is called with."
            ) from None

    def by_formula(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A launch gives nothing, and autograd does not know of it."""
        self.arguments(args, kwargs)
        if self.parameters is None:
            return theirs(self.formula, *args, **kwargs)
        with torch.no_grad():
            theirs(self.formula, *args, **self._keywords(kwargs))
        return None

    def _keywords(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in kwargs.items() if self.parameters is None or name in self.parameters}


class _Switch:
    def __init__(self) -> None:
        self.route: Route | None = None  # None outside of gm
        self.patches: dict[object, Callable[[], AbstractContextManager[Any]]] = {}  # by class, operator or launcher
        self.installed: contextlib.ExitStack | None = None
        self.absent: set[str] = set()  # kernels whose formula stood in at their last call. A compiler takes that too
        self.is_used = False


SWITCH = _Switch()


def reference(kernel: _Kernel, formula: Function) -> _Kernel:
    """Declare the plain torch code that a kernel computes. See docs/guides/kernels.md.

    For a function, use what this returns. A class, an operator and a `triton.jit` function are returned as they are.
    """
    if not callable(formula) or isinstance(formula, type) or formula is kernel:
        raise UsageError(f"The formula has to be another function, in plain torch code, and not {formula!r}.")
    if isinstance(kernel, nn.Module):
        raise UsageError(f"Give the module's class: `gm.reference({type(kernel).__name__}, lambda module, x: ...)`.")
    if not callable(kernel) and not _is_launched(kernel):
        raise UsageError(
            f"The kernel is {kernel!r}, which cannot be called. If its library may be missing, give a function that "
            "imports it when it is called."
        )
    SWITCH.is_used = True
    target, patch = _patch_for(kernel, formula)
    if patch is None:
        call = diverted(Kernel(_name_of(kernel), formula), cast(Function, kernel))
        return call if isinstance(kernel, FunctionType) else functools.partial(call)  # type: ignore[return-value]
    SWITCH.patches[target] = patch
    if SWITCH.installed:  # a model may import its kernels at its first call
        SWITCH.installed.enter_context(patch())
    return kernel


def diverted(kernel: Kernel, function: Function) -> Function:
    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if SWITCH.route is None:
            return function(*args, **kwargs)
        if _is_compiling():
            return (kernel.formula if kernel.name in SWITCH.absent else function)(*args, **kwargs)
        return SWITCH.route(kernel, function, args, kwargs)

    return call


@contextlib.contextmanager
def routed(route: Route) -> Iterator[None]:
    """Each call of a kernel goes to `route`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(setting(SWITCH, "route", route))
        if SWITCH.installed is None:
            stack.enter_context(setting(SWITCH, "installed", stack))
            for patch in list(SWITCH.patches.values()):
                stack.enter_context(patch())
        yield


def _is_launched(kernel: Any) -> bool:
    """Whether it is a `triton.jit` function, maybe with autotuning or heuristics around it."""
    return hasattr(kernel, "run") and hasattr(kernel, "arg_names")


def _patch_for(kernel: Any, formula: Function) -> tuple[object, Callable[[], AbstractContextManager[Any]] | None]:
    operator = getattr(kernel, "_opoverload", kernel)  # of `torch.library.custom_op`
    if isinstance(operator, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        packet: Any = getattr(operator, "overloadpacket", operator)
        overloads = [getattr(packet, name) for name in packet.overloads()]
        owners = [packet, *overloads] if operator is packet or len(overloads) == 1 else [operator]
        # By identity: a case file that is loaded again makes another operator of the same name.
        return id(owners[0]), functools.partial(_patched, Kernel(str(packet), formula), owners, "_op")
    if isinstance(kernel, type):
        declared = Kernel(kernel.__name__, formula)
        if issubclass(kernel, nn.Module):
            return kernel, functools.partial(_patched, declared, [kernel], "forward")
        if issubclass(kernel, torch.autograd.Function):
            return kernel, functools.partial(_patched_function, declared, kernel)
        raise UsageError(f"{kernel.__name__} is a class, but no module and no autograd.Function. Give its function.")
    if _is_launched(kernel):
        launch = Kernel(_name_of(kernel), formula, tuple(kernel.arg_names))
        return id(kernel), functools.partial(_patched, launch, [kernel], "run")
    return kernel, None


@contextlib.contextmanager
def _patched(kernel: Kernel, owners: list[Any], name: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner in owners:
            stack.enter_context(_attribute(owner, name, diverted(kernel, getattr(owner, name))))
        yield


@contextlib.contextmanager
def _patched_function(kernel: Kernel, kind: Any) -> Iterator[None]:
    """An alias of `apply` from before the pass cannot be diverted, and would leave the kernel unchecked."""
    apply, forward, depth = kind.apply, kind.forward, [0]

    def counted(*args: Any, **kwargs: Any) -> Any:
        depth[0] += 1
        try:
            return theirs(apply, *args, **kwargs)
        finally:
            depth[0] -= 1

    @functools.wraps(forward)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if not _is_compiling() and not depth[0] and not getattr(SWITCH.route, "is_in_a_kernel", True):
            raise UsageError(
                f"{kernel.name} was called through an alias of its `apply`, or a subclass, which gm cannot follow. "
                "Declare that, as in `alias = gm.reference(alias, formula)`."
            )
        return theirs(forward, *args, **kwargs)

    own = diverted(kernel, counted)

    def by_class(caller: Any, /, *args: Any, **kwargs: Any) -> Any:
        return own(*args, **kwargs) if caller is kind else theirs(super(kind, caller).apply, *args, **kwargs)

    with _attribute(kind, "apply", classmethod(by_class)), _attribute(kind, "forward", staticmethod(guarded)):
        yield


@contextlib.contextmanager
def _attribute(owner: Any, name: str, value: object) -> Iterator[None]:
    """An inherited one is inherited again afterwards."""
    before = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is None else setattr(owner, name, before)


def _name_of(kernel: Any) -> str:
    owner = getattr(kernel, "__self__", None)
    if isinstance(owner, type):  # as of `Function.apply`
        return owner.__name__
    inner = getattr(kernel, "func", None) or getattr(kernel, "fn", None)  # of a partial, and of Triton's wrappers
    return getattr(kernel, "__name__", None) or (_name_of(inner) if inner else type(kernel).__name__)
