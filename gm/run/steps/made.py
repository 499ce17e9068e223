"""The modules that a pass makes itself. None knows what holds it, so all are noted as they are made or copied.

The tensors of such modules are followed from the next backward pass on. What changes them between an update and the
next forward pass belongs to that update's step.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from gm.run.blame import theirs
from gm.run.model_parts import WRAPPED
from gm.run.settings import setting

OF_A_CLASS = 4  # modules that are followed without being called: a run may copy its model in each step
_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)  # they only add `module.` to each name


class MadeModules:
    def __init__(self) -> None:
        self._made = weakref.WeakValueDictionary[int, nn.Module]()
        self.has_news = False
        self._wrappers: list[weakref.ref[nn.Module]] | None = None

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        with after(nn.Module, "__init__", self._note), after(nn.Module, "__setstate__", self._note):
            yield

    def root_of(self, module: nn.Module) -> nn.Module:
        parents = self._parents()
        while id(module) in parents:
            module = parents.pop(id(module))
        return module

    def new_roots(self) -> list[nn.Module]:
        """All outermost ones, unless none has been made since the last time."""
        has_news, self.has_news = self.has_news, False
        parents = self._parents() if has_news else None
        return [] if parents is None else [each for each in self._holders() if id(each) not in parents]

    def wrappers(self) -> list[nn.Module]:
        if self._wrappers is None:
            self._wrappers = [weakref.ref(each) for each in list(self._made.values()) if is_wrapper(each)]
        return [each for each in (reference() for reference in self._wrappers) if each is not None]

    def _note(self, module: nn.Module) -> None:
        self._made[id(module)], self.has_news, self._wrappers = module, True, None

    def _holders(self) -> list[nn.Module]:
        return [each for each in list(self._made.values()) if not is_wrapper(each)]

    def _parents(self) -> dict[int, nn.Module]:
        held = (
            (child, each) for each in reversed(self._holders()) for child in each._modules.values() if child is not None
        )
        return {id(own): holder for child, holder in held for own in (child, unwrapped(child))}


def is_wrapper(module: nn.Module) -> bool:
    """Also one whose children cannot be read, as of TorchScript."""
    children = vars(module).get("_modules")
    return isinstance(module, _WRAPPERS) or not isinstance(children, dict) or not children.keys().isdisjoint(WRAPPED)


def unwrapped(module: nn.Module) -> nn.Module:
    children = vars(module).get("_modules")
    return (
        unwrapped(*children.values())
        if is_wrapper(module) and isinstance(children, dict) and len(children) == 1
        else module
    )


def after(kind: type, name: str, note: Callable[[Any], None]) -> contextlib.AbstractContextManager[None]:
    """`note` gets the object after each call of this method."""
    original = getattr(kind, name)

    @functools.wraps(original)
    def noted(owner: Any, /, *args: Any, **kwargs: Any) -> None:
        theirs(original, owner, *args, **kwargs)
        note(owner)

    return setting(kind, name, noted)
