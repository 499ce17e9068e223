"""The modules and tensors that a model holds, whether it is a module, a method, a closure or another callable."""

from __future__ import annotations

import functools
import sys
import types
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gm.environment.flags import AUTOCAST_DTYPES
from gm.environment.libraries import is_installed
from gm.key import Precision
from gm.run.inputs import Inputs
from gm.run.reach import Reach
from gm.tensors.kinds import holds_values, is_inexact
from gm.tensors.tree import items_of, length_of

WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")  # torch's wrappers put these in names
_MAX_DEPTH = 5  # a lambda that calls a helper that uses an object whose list holds the module
_MAX_ITEMS = 1_000  # of one container; a longer one is data, such as a vocabulary
_LAZY = (nn.parameter.UninitializedParameter, nn.parameter.UninitializedBuffer)


@dataclass
class ModelParts:
    roots: dict[str, nn.Module] = field(default_factory=dict)
    loose: dict[str, Tensor] = field(default_factory=dict)
    packages: set[str] = field(default_factory=set)  # top-level, of the callables on the way
    kinds: set[type] = field(default_factory=set)  # the classes on the way, and those of its objects
    starts: dict[str, object] = field(default_factory=dict)  # the model, and the inputs that no pass gets a copy of
    are_found_late: ClassVar[bool] = False  # as a script's are, which each pass makes anew
    _wrapped: ClassVar[tuple[str, ...]] = ("_orig_mod",)  # the words that are left out of names

    @classmethod
    def of(cls, model: object, inputs: object = ()) -> ModelParts:
        found = cls(starts={"": model} | {f"input.{path}": each for path, each in Inputs.of(inputs).objects().items()})
        found._search(model, "", 0, set())
        if len(found.roots) == 1:
            found.roots = {"": next(iter(found.roots.values()))}
        return found

    @property
    def has_news(self) -> bool:
        """Whether the pass has made modules since the last that it met."""
        return False

    def meet(self, module: nn.Module) -> list[Tensor] | None:
        """A pass calls a module that is none of these. If it has become one, the tensors that came with it."""
        return None

    def modules(self) -> dict[str, nn.Module]:
        """Each module once, by its first name. `torch.compile`'s wrapper does not count."""
        named: dict[str, nn.Module] = {}
        seen: set[nn.Module] = set()
        for prefix, root in self.roots.items():
            for name, module in root.named_modules(seen, prefix):
                named[".".join(part for part in name.split(".") if part not in self._wrapped)] = module
        return named

    def named_tensors(self) -> dict[str, Tensor]:
        """Parameters, buffers and tensors closed over, under every name that they have."""
        held = (pair for name, tensor in self._held().items() for pair in _unwrapped(name, tensor))
        return {name: tensor for name, tensor in held if is_plain(tensor)}

    def wrappers(self) -> list[Tensor]:
        """Quantised weights, whose codes and scales are among the named tensors in their place."""
        return list({id(each): each for each in self._held().values() if _is_wrapper(each)}.values())

    def _held(self) -> dict[str, Tensor]:
        named = {
            _name_in(prefix, name): tensor
            for prefix, module in self.modules().items()
            for name, tensor in (*module._parameters.items(), *module._buffers.items())
            if tensor is not None
        }
        return named | {name + "'" * (name in named): tensor for name, tensor in self.loose.items()}

    def state(self) -> dict[str, Tensor]:
        """The same, each once by its first name."""
        first: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self.named_tensors().items():
            first.setdefault(id(tensor), (name, tensor))
        return dict(first.values())

    def saved_buffers(self) -> dict[str, Tensor]:
        """Those that a checkpoint holds. The others are caches."""
        return {
            _name_in(prefix, name): buffer
            for prefix, module in self.modules().items()
            for name, buffer in module._buffers.items()
            if buffer is not None
            and is_plain(buffer)
            and name not in getattr(module, "_non_persistent_buffers_set", ())
        }

    def owner_of(self, name: str) -> str | None:
        """The module that holds the tensor of this name."""
        return self.owners().get(name)

    def owners(self) -> dict[str, str]:
        return {
            _name_in(prefix, name): prefix
            for prefix, module in self.modules().items()
            for name, _ in (*module._parameters.items(), *module._buffers.items())
        }

    def label(self, name: str | None) -> str | None:
        """What messages call a module. The outermost has no name, so it goes by its class."""
        return type(self.roots[""]).__name__ if name == "" else name

    def short_precision(self) -> Precision | None:
        """`bf16` or `fp16`, if most of the weights are stored so."""
        sizes: Counter[torch.dtype] = Counter()
        for tensor in filter(is_inexact, self.state().values()):
            sizes[tensor.dtype] += tensor.numel()
        return next((p for p, dtype in AUTOCAST_DTYPES.items() if 2 * sizes[dtype] > sizes.total()), None)

    def reach(self) -> Reach:
        """All that the model and the objects among its inputs reach now."""
        return Reach.of(self.starts, self.modules().values())

    def all_tensors(self, reach: Reach) -> list[Tensor]:
        """The state, and the tensors in attributes and other objects, which `Module.to` would leave behind."""
        return list({id(t): t for t in (*self.state().values(), *filter(is_plain, reach.tensors))}.values())

    def defining_packages(self) -> set[str]:
        modules = self.modules().values()
        helpers = {type(each) for held in (self.starts, *map(vars, modules)) for each in held.values()} | self.kinds
        kinds = {base for kind in set(map(type, modules)) for base in kind.__mro__}
        kinds |= {base for kind in helpers for base in kind.__mro__ if _is_written_with_torch(base)}
        return self.packages | {kind.__module__.partition(".")[0] for kind in kinds}

    def _search(self, value: object, name: str, depth: int, seen: set[int]) -> None:
        if id(value) in seen or depth > _MAX_DEPTH:
            return
        seen.add(id(value))
        if isinstance(value, nn.Module):
            self.roots[name + "'" * (name in self.roots)] = value
        elif isinstance(value, Tensor):
            self.loose[name + "'" * (name in self.loose)] = value
        elif isinstance(value, type):
            self.kinds.add(value)
        elif not isinstance(value, types.ModuleType):
            self.kinds.add(type(value))
            if callable(value) and isinstance(module := getattr(value, "__module__", None), str):
                self.packages.add(module.partition(".")[0])
            for label, item in _reachable(value):
                is_call = isinstance(value, (types.FunctionType, types.MethodType, functools.partial))
                self._search(item, label if is_call or not name else f"{name}.{label}", depth + 1, seen)


def _name_in(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def _is_written_with_torch(kind: type) -> bool:
    """A scheduler is no module and cannot be called, and yet it computes. A path or a progress bar does not."""
    return getattr(sys.modules.get(kind.__module__), "__dict__", {}).get("torch") is torch


def _reachable(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, types.MethodType):
        yield "", value.__self__
    elif isinstance(value, functools.partial):
        yield from (("", value.func), *_items(value.args), *_items(value.keywords))
    elif isinstance(value, types.FunctionType):
        yield from _used_by(value)
    elif isinstance(value, (Mapping, list, tuple)):
        yield from _items(value)
    elif not type(value).__module__.startswith(("_pytest", "logging", "gm.")):
        yield from _items(getattr(value, "__dict__", None))


def _used_by(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    defaults = function.__defaults__ or ()
    yield from zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    if not is_installed(code.co_filename):
        yield from ((name, function.__globals__[name]) for name in _names(code) if name in function.__globals__)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _items(value: object) -> list[tuple[str, object]]:
    if not isinstance(value, (dict, list, tuple)) or length_of(value) > _MAX_ITEMS:
        return []
    items = enumerate(items_of(value) or ())  # an optimizer's keys are tensors, whose text would be no name
    return [(str(place if isinstance(key, Tensor) else key), item) for place, (key, item) in items]


def _is_wrapper(tensor: Tensor) -> bool:
    """One that is trained keeps its name for its gradient, and a sharded one is gathered."""
    is_whole = tensor.requires_grad or tensor.is_nested or hasattr(tensor, "device_mesh")
    return not is_whole and hasattr(tensor, "__tensor_flatten__") and not holds_values(type(tensor))


def _unwrapped(name: str, tensor: Any) -> list[tuple[str, Tensor]]:
    if not _is_wrapper(tensor):
        return [(name, tensor)]
    return [pair for at in tensor.__tensor_flatten__()[0] for pair in _unwrapped(f"{name}.{at}", getattr(tensor, at))]


def is_plain(tensor: Tensor) -> bool:
    return not _is_wrapper(tensor) and not isinstance(tensor, _LAZY) and not tensor.is_meta and not tensor.is_nested
