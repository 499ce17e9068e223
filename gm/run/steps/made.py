"""The modules that a pass makes itself. None knows what holds it, so all are noted as they are made or copied."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from gm.run.blame import theirs
from gm.run.settings import setting

_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)  # they only add `module.` to each name


class MadeModules:
    def __init__(self) -> None:
        self._made = weakref.WeakValueDictionary[int, nn.Module]()
        self._has_news = False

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
        has_news, self._has_news = self._has_news, False
        parents = self._parents() if has_news else None
        return [] if parents is None else [each for each in self._holders() if id(each) not in parents]

    def _note(self, module: nn.Module) -> None:
        self._made[id(module)], self._has_news = module, True

    def _holders(self) -> list[nn.Module]:
        return [each for each in list(self._made.values()) if not is_wrapper(each)]

    def _parents(self) -> dict[int, nn.Module]:
        return {id(child): each for each in reversed(self._holders()) for child in each._modules.values()}


def is_wrapper(module: nn.Module) -> bool:
    """Also one whose children cannot be read, as of TorchScript."""
    children = vars(module).get("_modules")
    return isinstance(module, _WRAPPERS) or not isinstance(children, dict) or "_orig_mod" in children


def after(kind: type, name: str, note: Callable[[Any], None]) -> contextlib.AbstractContextManager[None]:
    """`note` gets the object after each call of this method."""
    original = getattr(kind, name)

    @functools.wraps(original)
    def noted(owner: Any, /, *args: Any, **kwargs: Any) -> None:
        theirs(original, owner, *args, **kwargs)
        note(owner)

    return setting(kind, name, noted)
