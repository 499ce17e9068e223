"""The models of a script, which appear only as it calls them."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gm.run.blame import theirs
from gm.run.model_parts import ModelParts
from gm.run.settings import setting

_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)  # they only add `module.` to each name


class FoundParts(ModelParts):
    """The first model that is called has no name of its own, and each later one goes by its class."""

    are_found_late = True

    def __init__(self) -> None:
        super().__init__()
        self.has_stepped = False
        self._made = weakref.WeakValueDictionary[int, nn.Module]()
        self._restarted = weakref.WeakValueDictionary[int, Tensor]()  # given to an optimizer after the first step

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """A module does not know what holds it, so all are noted as they are made or copied."""

        def noting(original: Callable[..., Any], note: Callable[[Any], None]) -> Callable[..., Any]:
            @functools.wraps(original)
            def noted(owner: Any, /, *args: Any, **kwargs: Any) -> None:
                theirs(original, owner, *args, **kwargs)
                note(owner)

            return noted

        with contextlib.ExitStack() as stack:
            places = (nn.Module, "__init__", self._note), (nn.Module, "__setstate__", self._note)
            for kind, name, note in (*places, (Optimizer, "add_param_group", self._note_group)):
                stack.enter_context(setting(kind, name, noting(getattr(kind, name), note)))
            yield

    def meet(self, module: nn.Module) -> list[Tensor] | None:
        if _is_wrapper(module) or not any(each.is_floating_point() for each in module.parameters()):
            return None
        before, root = self.state(), self._root_of(module)
        inside = set(map(id, root.modules()))
        taken = [name for name, other in self.roots.items() if id(other) in inside or self._resumes(root, other)]
        self.roots = {name: other for name, other in self.roots.items() if name not in taken[1:]}
        self.roots[taken[0] if taken else self._name_for(root)] = root
        known = set(map(id, before.values()))
        return [tensor for tensor in self.state().values() if id(tensor) not in known]

    def outline(self) -> Outline:
        modules = {
            name: (type(each).__name__, [*each._parameters, *each._buffers]) for name, each in self.modules().items()
        }
        return Outline(list(self.roots), modules, self.defining_packages())

    def _note(self, module: nn.Module) -> None:
        self._made[id(module)] = module

    def _note_group(self, optimizer: Optimizer) -> None:
        if self.has_stepped:
            self._restarted.update({id(each): each for each in optimizer.param_groups[-1]["params"]})

    def _root_of(self, module: nn.Module) -> nn.Module:
        holders = (each for each in reversed(list(self._made.values())) if not _is_wrapper(each))
        parents = {id(child): each for each in holders for child in each._modules.values()}
        while id(module) in parents:
            module = parents.pop(id(module))
        return module

    def _resumes(self, new: nn.Module, old: nn.Module) -> bool:
        """Whether it is trained in the other's place, as after a checkpoint is loaded."""
        is_alike = type(new) is type(old) and dict(new.named_parameters()).keys() == dict(old.named_parameters()).keys()
        return is_alike and any(id(each) in self._restarted for each in new.parameters())

    def _name_for(self, root: nn.Module) -> str:
        name = type(root).__name__ if self.roots else ""
        while name in self.roots:
            name += "'"
        return name


@dataclass(frozen=True)
class Outline:
    """What gm's own process has to know of them: names, and no tensor."""

    roots: list[str]
    modules: dict[str, tuple[str, list[str]]]  # each one's class, and the names of its tensors
    packages: set[str]

    def parts(self) -> ModelParts:
        made: dict[str, nn.Module] = {}
        for name, (kind, tensors) in self.modules.items():
            made[name] = type(kind, (nn.Module,), {})()
            made[name]._buffers.update(dict.fromkeys(tensors))
            if name not in self.roots:
                parent, _, own = name.rpartition(".")
                made[parent]._modules[own] = made[name]
        return ModelParts({name: made[name] for name in self.roots if name in made}, packages=self.packages)


def _is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, _WRAPPERS) or "_orig_mod" in module._modules
