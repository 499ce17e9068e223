"""Copying a model, be it a module or a function that closes over some."""

from __future__ import annotations

import contextlib
import copy
import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gm.errors import UsageError
from gm.run.blame import brief
from gm.run.model_parts import ModelParts
from gm.tensors.kinds import widened_to

_Model = TypeVar("_Model", bound=Callable[..., Any])


def copy_of(model: _Model, dtype: torch.dtype | None = None) -> _Model:
    """A model that shares no module or tensor with this one. `dtype` widens its tensors."""
    own = ModelParts.of(model)
    computed = (
        tensor for tensor in own.all_tensors(own.reach()) if not tensor.is_leaf
    )  # such as weight_norm's; deepcopy refuses
    try:
        twin = _copied(model, {id(tensor): tensor.detach().clone() for tensor in computed})
    except Exception as error:
        raise UsageError(
            f"A form needs a model of its own, and this one cannot be copied ({brief(error)}). Build it inside a case."
        ) from error
    parts = ModelParts.of(twin)
    if overlap(parts, own):
        raise UsageError(
            "A form needs a model of its own, and gm cannot copy all that this callable reaches. Give it the module "
            "itself, or build the modules inside a case."
        )
    for tensor in parts.all_tensors(parts.reach()):
        tensor.data = widened_to(dtype, tensor.data)
    return twin


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    """As `copy.deepcopy`, which takes a function for a constant whatever it closes over."""
    if id(value) in memo:
        return memo[id(value)]
    parts = ModelParts.of(value)
    if not parts.roots and not parts.loose:
        return value
    if isinstance(value, functools.partial):
        arguments = [_copied(each, memo) for each in value.args]
        return functools.partial(
            _copied(value.func, memo),
            *arguments,
            **{name: _copied(each, memo) for name, each in value.keywords.items()},
        )
    if isinstance(value, types.FunctionType):
        return _copied_function(value, memo)
    return copy.deepcopy(value, memo)


def _copied_function(function: types.FunctionType, memo: dict[int, Any]) -> types.FunctionType:
    cells, names = [types.CellType() for _ in function.__closure__ or ()], dict(function.__globals__)
    twin = memo[id(function)] = types.FunctionType(function.__code__, names, function.__name__, None, tuple(cells))
    for cell, own in zip(cells, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            cell.cell_contents = _copied(own.cell_contents, memo)
    names |= {name: _copied(names[name], memo) for name in _names_in(function.__code__) if name in names}
    twin.__defaults__ = tuple(_copied(each, memo) for each in function.__defaults__ or ()) or None
    twin.__kwdefaults__ = {name: _copied(each, memo) for name, each in (function.__kwdefaults__ or {}).items()}
    vars(twin).update({name: _copied(each, memo) for name, each in vars(function).items()})
    return twin


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


def overlap(first: ModelParts, second: ModelParts) -> bool:
    held = [{id(each) for each in (*parts.modules().values(), *parts.state().values())} for parts in (first, second)]
    return not held[0].isdisjoint(held[1])
