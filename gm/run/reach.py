"""Everything that a pass can reach and change: objects, containers, variables, generators and their tensors."""

from __future__ import annotations

import collections
import dis
import enum
import functools
import random
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gm.environment.libraries import is_installed
from gm.tensors.tree import elements_of, length_of

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
CONTAINERS = (dict, list, set, collections.deque, bytearray)
_ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size))
_MAX_ITEMS = 10_000  # of a container that is looked into: an optimizer has a few thousand, and a data set more
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_HOOKS = sorted(name for name in _MODULE_INTERNALS if name.startswith(("_forward_", "_backward_")))
_MODULE_CONTENTS = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
# What these hold belongs to the process, and not to a model: rewinding it would lose logs, reports or compiled code.
_MACHINERY = frozenset(("gm", "_pytest", "pytest", "pluggy", "xdist", "tqdm", "rich", "triton", "PIL", "numpy"))
_STATE_IN_PYTHON = frozenset(("builtins", "collections", "types", "argparse", "__main__"))
_STATE_IN_TORCH = ("torch.nn.", "torch.optim.", "torch.utils.data.", "torch.distributions.", "torch.ao.", "torch.amp.")
_STATE_IN_OLD_TORCH = ("torch.cuda.amp.",)


@dataclass(frozen=True)
class Variable:
    """A place outside any container that a pass can assign to: a slot, a closure's cell or a class's attribute."""

    owner: object
    name: str


@dataclass
class Reach:
    """What can be reached at one moment. Each thing is listed once, under the shortest path that leads to it."""

    containers: list[Any] = field(default_factory=list)  # the `__dict__` of an object is one
    variables: list[Variable] = field(default_factory=list)
    arrays: list[np.ndarray[Any, Any]] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    on_host: set[int] = field(default_factory=set)  # ids of tensors that their owner needs on the CPU
    generators: dict[str, Any] = field(default_factory=dict)
    iterators: list[str] = field(default_factory=list)  # which cannot be rewound
    is_compiled: bool = False  # some function is the work of `torch.compile`
    _seen: dict[int, object] = field(default_factory=dict)  # it keeps them alive, so that no id is used twice

    @classmethod
    def of(cls, roots: Mapping[str, object], known: Iterable[nn.Module] = ()) -> Reach:
        """The own tables of the `known` modules are left out."""
        found, listed = cls(), set(map(id, known))
        queue = collections.deque(roots.items())
        while queue:
            path, value = queue.popleft()
            if id(value) not in found._seen:
                found._seen[id(value)] = value
                inner = found._visit(path, value, id(value) in listed)
                for key, item in inner:
                    if isinstance(item, Tensor):
                        found.tensors.append(item)
                    elif type(item) not in _ATOMS and id(item) not in found._seen:
                        queue.append((_joined(path, key), item))
        found.tensors = list({id(tensor): tensor for tensor in found.tensors}.values())
        return found

    def _visit(self, path: str, value: Any, is_known: bool) -> Iterable[tuple[object, object]]:
        if isinstance(value, nn.Module):
            return self._module(value, is_known)
        if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            self.generators[path + "'" * (path in self.generators)] = value
        elif type(value) is np.ndarray:
            self.arrays.append(value)
        elif isinstance(value, types.MethodType):
            return ("", value.__self__), ("", value.__func__)
        elif isinstance(value, (types.BuiltinMethodType, types.MethodWrapperType)):
            return [("", value.__self__)]
        elif isinstance(value, functools.partial):
            return ("", value.func), *enumerate(value.args), *value.keywords.items()
        elif isinstance(value, types.FunctionType):
            return self._function(value)
        elif isinstance(value, type):
            return self._class(value)
        elif not isinstance(value, (types.ModuleType, enum.Enum)):
            return self._object(path, value)
        return ()

    def _module(self, module: nn.Module, is_known: bool) -> list[tuple[object, object]]:
        """Most of a model is modules, and most of their attributes are numbers and tuples of those."""
        if isinstance(module, torch.jit.ScriptModule):
            return []
        own = vars(module)
        if not is_known:
            self.containers += tables_of(module)
        held: list[tuple[object, object]] = [
            (name, value)
            for name, value in own.items()
            if name not in _MODULE_INTERNALS
            and not _ATOMS.issuperset(map(type, value if type(value) is tuple else [value]))
        ]
        for table in filter(None, map(own.get, _MODULE_CONTENTS)):
            held += table.items()
        return [*held, ("", type(module))]

    def _object(self, path: str, value: Any) -> Iterator[tuple[object, object]]:
        kind = type(value)
        if isinstance(value, CONTAINERS):
            self.containers.append(value)
        if isinstance(value, (dict, list, tuple, collections.deque)) and length_of(value) <= _MAX_ITEMS:
            yield from dict.items(value) if isinstance(value, dict) else enumerate(elements_of(value))
        if kind in (dict, list, tuple):
            return
        if isinstance(value, Iterator) and not _is_users(kind):
            self.iterators.append(path)
        if _holds_state(kind):
            self.on_host.update(map(id, _kept_on_host(value)))
            if type(own := getattr(value, "__dict__", None)) is dict:
                self.containers.append(own)
                yield from own.items()
            for slot in _slots(kind):
                self.variables.append(Variable(value, slot))
                yield slot, getattr(value, slot, None)
            yield "", kind

    def _function(self, function: types.FunctionType) -> Iterator[tuple[object, object]]:
        code = function.__code__
        self.is_compiled |= _is_compiled(function)
        if _package(function) in _MACHINERY or str(function.__module__).startswith("torch._"):
            yield "", getattr(function, "__wrapped__", None)
            return
        is_users = not is_installed(code.co_filename) and _package(function) not in _PYTHON
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.variables.append(Variable(cell, "cell_contents"))
            yield name, value_of(self.variables[-1])
        yield from enumerate(function.__defaults__ or ())
        yield from (function.__kwdefaults__ or {}).items()
        if is_users:
            self.containers.append(vars(function))
            yield from vars(function).items()
            names = _GlobalsOf(function.__globals__)
            for name in _global_names(code):
                self.variables.append(Variable(names, name))
                yield name, function.__globals__.get(name)

    def _class(self, kind: type) -> Iterator[tuple[object, object]]:
        """Only the user's own: their attributes, and the globals that their methods use."""
        if _is_users(kind):
            for name, value in vars(kind).items():
                if isinstance(value, (types.FunctionType, staticmethod, classmethod, property)):
                    yield "", getattr(value, "__func__", None) or getattr(value, "fget", value)
                elif not name.startswith(("__", "_abc")) and not hasattr(type(value), "__get__"):
                    self.variables.append(Variable(kind, name))
                    yield name, value
            yield from (("", base) for base in kind.__bases__)


class _GlobalsOf:
    """A function's globals as the attributes of an object."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


UNSET = object()
_PYTHON = sys.stdlib_module_names - {"__main__"}


def value_of(variable: Variable) -> object:
    try:
        return getattr(variable.owner, variable.name)
    except (AttributeError, ValueError):  # an empty cell raises the latter
        return UNSET


def tables_of(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts that hold a module's parameters, buffers, hooks and attributes. A lazy module is built only once."""
    if isinstance(module, torch.jit.ScriptModule):
        return []
    own = vars(module)
    changing = () if isinstance(module, nn.modules.lazy.LazyModuleMixin) else (own, *map(own.get, _HOOKS))
    return [module._parameters, module._buffers, *(table for table in changing if table is not None)]


def _is_a(value: object, package: str, name: str) -> bool:
    return any(kind.__name__ == name and _package(kind) == package for kind in type(value).__mro__)


def _kept_on_host(value: object) -> Iterator[object]:
    """An optimizer reads its count of steps in Python, and a scheduler of diffusers hands its tables to NumPy.

    A loader can neither pin what is on a GPU, nor read it in a worker.
    """
    is_loader = isinstance(value, torch.utils.data.DataLoader) and (value.pin_memory or value.num_workers)
    if is_loader or _is_a(value, "transformers", "Trainer"):
        yield from Reach.of({name: each for name, each in vars(value).items() if name.endswith("dataset")}).tensors
    if isinstance(value, torch.optim.Optimizer):
        for group in getattr(value, "param_groups", ()):
            if not group.get("capturable") and not group.get("fused"):
                yield from (value.state.get(parameter, {}).get("step") for parameter in group["params"])
    elif _is_a(value, "diffusers", "SchedulerMixin"):
        yield from vars(value).values()


def _is_compiled(function: types.FunctionType) -> bool:
    """`torch.compiler.disable` wraps a function in the same way, as it does each optimizer's."""
    return hasattr(function, "_torchdynamo_orig_callable") and not getattr(function, "_torchdynamo_disable", False)


def _joined(path: str, key: object) -> str:
    name = str(key) if isinstance(key, (str, int)) else "*"
    return f"{path}.{name}" if path and name else path or name


def _package(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _holds_state(kind: type) -> bool:
    package = _package(kind)
    if package == "torch":
        return f"{kind.__module__}.".startswith(_STATE_IN_TORCH + _STATE_IN_OLD_TORCH)
    return package in _STATE_IN_PYTHON or not (package in _MACHINERY or package in _PYTHON)


def _is_users(kind: type) -> bool:
    return _is_users_module(str(kind.__module__))


@functools.cache
def _is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    if package in _MACHINERY or package in _PYTHON or package == "torch":
        return False
    return not is_installed(getattr(sys.modules.get(package), "__file__", None) or "")


def _slots(kind: type) -> list[str]:
    declared = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for own in declared for name, value in own.items() if isinstance(value, types.MemberDescriptorType)]


@functools.lru_cache(maxsize=4_096)  # functions: more than a project has, and no leak for generated ones
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    inner = (name for each in code.co_consts if isinstance(each, types.CodeType) for name in _global_names(each))
    return tuple(dict.fromkeys([*names, *inner]))
