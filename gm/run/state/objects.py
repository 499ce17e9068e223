"""Which objects the containers, attributes and variables hold. Only what has changed is written back."""

from __future__ import annotations

import contextlib
import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gm.run.model_parts import ModelParts
from gm.run.reach import CONTAINERS, UNSET, Variable, tables_of, value_of

_LARGEST_ARRAY = 1 << 26  # bytes, copied in 20 ms. A larger one is data, and a pass that changes it is refused


class Containers:
    """Dicts, lists, sets and queues, and with their `__dict__` plain objects, optimizers and schedulers."""

    def __init__(self, containers: Iterable[Any]) -> None:
        self._saved = [(container, _contents(container)) for container in containers]

    def impurity(self) -> None:
        return None

    def restore(self) -> None:
        for container, saved in self._saved:
            if not _holds(container, saved):
                _refill(container, saved)

    @contextlib.contextmanager
    def lasting(self) -> Iterator[None]:
        """A container that is changed inside is restored to what it holds afterwards."""
        before = [_contents(container) for container, _ in self._saved]
        yield
        pairs = zip(self._saved, before, strict=True)
        self._saved = [(each, saved if _holds(each, was) else _contents(each)) for (each, saved), was in pairs]


class Attributes(Containers):
    """Which objects the modules' attributes, parameters and buffers are, as opposed to what values they hold.

    A table that a module caches on its first call is thus made anew by each pass, in that pass's own dtype.
    """

    def __init__(self, parts: ModelParts) -> None:
        super().__init__(table for module in parts.modules().values() for table in tables_of(module))


class Variables:
    """Slots, the variables of closures, and the globals and class attributes of the user's own code."""

    def __init__(self, variables: Iterable[Variable]) -> None:
        self._saved = [(variable, value_of(variable)) for variable in variables]

    def impurity(self) -> None:
        return None

    def restore(self) -> None:
        for variable, saved in self._saved:
            if value_of(variable) is not saved:
                kind = type if isinstance(variable.owner, type) else object  # a frozen class forbids its own way
                if saved is UNSET:
                    kind.__delattr__(variable.owner, variable.name)  # type: ignore[arg-type]
                else:
                    kind.__setattr__(variable.owner, variable.name, saved)  # type: ignore[arg-type]

    @contextlib.contextmanager
    def lasting(self) -> Iterator[None]:
        before = [value_of(variable) for variable, _ in self._saved]
        yield
        pairs = zip(self._saved, before, strict=True)
        self._saved = [(each, saved if value_of(each) is was else value_of(each)) for (each, saved), was in pairs]


class Arrays:
    """The values of NumPy arrays."""

    def __init__(self, arrays: Iterable[np.ndarray[Any, Any]]) -> None:
        own = (array for array in arrays if array.flags.writeable and array.nbytes <= _LARGEST_ARRAY)
        self._saved = [(array, array.copy()) for array in own]

    def impurity(self) -> None:
        return None

    def restore(self) -> None:
        for array, saved in self._saved:
            if array.shape == saved.shape and array.flags.writeable:
                np.copyto(array, saved)


def _base_of(container: Any) -> Any:
    """A subclass may forbid changes, or react to them."""
    return next(kind for kind in (OrderedDict, *CONTAINERS) if isinstance(container, kind))


def _contents(container: Any) -> list[Any]:
    """For a dict, its keys and then its values."""
    kind = dict if type(container) is dict else _base_of(container)
    return [*kind.keys(container), *kind.values(container)] if issubclass(kind, dict) else [*kind.__iter__(container)]


def _holds(container: Any, contents: list[Any]) -> bool:
    now = _contents(container)
    return len(now) == len(contents) and all(map(operator.is_, now, contents))


def _refill(container: Any, contents: list[Any]) -> None:
    kind, half = _base_of(container), len(contents) // 2
    kind.clear(container)
    if issubclass(kind, dict):
        for key, value in zip(contents[:half], contents[half:], strict=True):
            kind.__setitem__(container, key, value)
    else:
        (kind.update if kind is set else kind.extend)(container, contents)
