"""Giving an engine the module that it needs, when a case's model is a function or a method."""

from __future__ import annotations

import contextlib
import inspect
from collections import OrderedDict
from collections.abc import Callable, Generator, Mapping
from typing import Any

from torch import nn

from gm.errors import UsageError
from gm.forms.source import Model
from gm.run.model_parts import ModelParts
from gm.run.settings import setting

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")  # a module's tables


class Holder(nn.Module):
    """Any callable as a module, with the modules that it reaches as children."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.held = nn.ModuleList(ModelParts.of(model).roots.values())
        self.training = any(module.training for module in self.held)
        self._call = lambda *args, **kwargs: model(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


def as_module(model: Model) -> nn.Module:
    return model if isinstance(model, nn.Module) else Holder(model)


def yields(model: Model) -> bool:
    """Whether the model is a run of steps."""
    calls = (model, getattr(model, "forward", None), type(model).__call__)
    return any(map(inspect.isgeneratorfunction, calls))


def in_place(model: Model, convert: Callable[[nn.Module], Model]) -> Model:
    """Convert the modules that a model calls, and leave the code around them as it is."""
    return methods_in_place(model, lambda module: {"forward": convert(module)})


def methods_in_place(model: Model, convert: Callable[[nn.Module], Mapping[str, Model]]) -> Model:
    """`convert` gives what stands in for each of a module's methods, by name."""
    detours = []
    for module in _called_by(model):
        hooks = {table: set(own) for table in _HOOKS if (own := getattr(module, table, None))}
        detours += [_Detour(module, hooks, *method) for method in convert(module).items()]
    is_run = yields(model)
    if inspect.ismethod(model) and isinstance(model.__self__, nn.Module):  # it was bound before its detour
        model = vars(model.__self__).get(model.__name__, model)

    def require_used() -> None:
        if not any(detour.is_used for detour in detours):
            raise UsageError(
                "The case calls no module that this form could stand in for. Call the module itself, and not one of "
                "its methods, or convert it with a gm.Form of your own."
            )

    def call(*args: Any, **kwargs: Any) -> Any:
        value = model(*args, **kwargs)
        require_used()
        return value

    def steps(*args: Any, **kwargs: Any) -> Generator[Any, None, Any]:
        value = yield from model(*args, **kwargs)
        require_used()
        return value

    return steps if is_run else call


def _called_by(model: Model) -> list[nn.Module]:
    """A module that itself yields is the loop, and its children are the models."""
    roots = ModelParts.of(model).roots.values()
    return [module for root in roots for module in (root.children() if yields(root) else [root])]


class _Detour:
    """Sends the calls of a module's method to its converted form, which may in turn call the module.

    The `hooks` that the module had before its conversion run around the detour, and so must not run inside it too.
    """

    def __init__(self, module: nn.Module, hooks: Mapping[str, set[int]], name: str, converted: Model) -> None:
        self._module, self._name, self._converted, self._own = module, name, converted, getattr(module, name)
        self._hooks, self.is_used = hooks, False
        setattr(module, name, self._call)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        self.is_used = True
        with contextlib.ExitStack() as stack:
            stack.enter_context(setting(self._module, self._name, self._own))
            for table, keys in self._hooks.items():
                later = OrderedDict(each for each in getattr(self._module, table).items() if each[0] not in keys)
                stack.enter_context(setting(self._module, table, later))
            return self._converted(*args, **kwargs)
