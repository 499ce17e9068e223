"""The models of a script, which appear only as it calls them."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import Optimizer

from gm.run.gathering import is_flattened
from gm.run.model_parts import WRAPPED, ModelParts
from gm.run.scripts.flat import FlatShards
from gm.run.steps.made import MadeModules, after, unwrapped


class FoundParts(ModelParts):
    """The first model that is called has no name of its own, and each later one goes by its class."""

    are_found_late, _wrapped = True, WRAPPED

    def __init__(self) -> None:
        super().__init__()
        self.has_stepped = False
        self._made, self._flat = MadeModules(), FlatShards()
        self._wrappers = weakref.WeakSet[nn.Module]()
        self._restarted = weakref.WeakValueDictionary[int, Tensor]()  # given to an optimizer after the first step

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        with self._made.watched(), after(Optimizer, "add_param_group", self._note_group):
            yield

    def meet(self, module: nn.Module) -> list[Tensor] | None:
        """A wrapper stands for what it wraps, whose weights it may change before it calls that."""
        if module in self._wrappers or not any(each.is_floating_point() for each in module.parameters()):
            return None
        before, inner = self.state(), unwrapped(module)
        if inner is not module:
            self._wrappers.add(module)
            if any(inner is each for each in self.modules().values()):
                return None
        root = self._made.root_of(inner)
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

    def _held(self) -> dict[str, Tensor]:
        held = super()._held()
        if not (pieces := list(self._flat.by_owner(self._made.wrappers()))):
            return held
        names = {module: name for name, module in self.modules().items()}
        own = {f"{names[module]}.{name}".removeprefix("."): piece for module, name, piece in pieces if module in names}
        order = {name: at for at, name in enumerate(names.values())}
        kept = {name: each for name, each in held.items() if not is_flattened(each)} | own
        return dict(sorted(kept.items(), key=lambda item: order[item[0].rpartition(".")[0]]))

    def _note_group(self, optimizer: Optimizer) -> None:
        if self.has_stepped:
            self._restarted.update({id(each): each for each in optimizer.param_groups[-1]["params"]})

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
