"""The models of a script, which appear only as it calls them."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gm.run.dispatch import unobserved
from gm.run.gathering import is_flattened, shard_of
from gm.run.model_parts import WRAPPED, ModelParts, is_plain
from gm.run.scripts.flat import FlatShards
from gm.run.steps.made import OF_A_CLASS, MadeModules, after, unwrapped


class FoundParts(ModelParts):
    """The first model that is called has no name of its own. Each other one goes by its class, even if never called."""

    are_found_late, _wrapped = True, WRAPPED

    def __init__(self) -> None:
        super().__init__()
        self.has_stepped = False
        self._made, self._flat = MadeModules(), FlatShards()
        self._wrappers = weakref.WeakSet[nn.Module]()
        self._trained = weakref.WeakValueDictionary[int, Tensor]()  # given to an optimizer
        self._restarted = weakref.WeakValueDictionary[int, Tensor]()  # and that after the first step

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        with self._made.watched(), after(Optimizer, "add_param_group", self._note_group):
            yield

    @property
    def has_news(self) -> bool:
        return self._made.has_news

    def meet(self, module: nn.Module) -> list[Tensor] | None:
        """A wrapper stands for what it wraps, whose weights it may change before it calls that."""
        if (module in self._wrappers and not self.has_news) or not _has_weights(module):
            return None
        before, inner, known = self.state(), unwrapped(module), set(map(id, self.modules().values()))
        if inner is not module:
            self._wrappers.add(module)
        called = self._made.root_of(inner)
        new = [each for each in self._made.new_roots() if id(each) not in known and each is not called]
        new = [*[called] * (id(inner) not in known or id(called) not in known), *filter(_has_weights, new)]
        successors = self._successors([each for each in new if id(each) not in known])
        for root in new:
            inside = set(map(id, root.modules()))
            taken = [name for name, other in self.roots.items() if id(other) in inside or successors.get(name) is root]
            if taken or root is called or sum(type(each) is type(root) for each in self.roots.values()) <= OF_A_CLASS:
                self.roots = {name: other for name, other in self.roots.items() if name not in taken[1:]}
                self.roots[taken[0] if taken else self._name_for(root)] = root
        known = set(map(id, before.values()))
        return [tensor for tensor in self.state().values() if id(tensor) not in known] if new else None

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
        self._trained.update({id(each): each for each in optimizer.param_groups[-1]["params"]})
        if self.has_stepped:
            self._restarted.update({id(each): each for each in optimizer.param_groups[-1]["params"]})

    def _successors(self, new: list[nn.Module]) -> dict[str, nn.Module]:
        """If a new optimizer trains a new model, as after a resume, each new one takes the place of the most alike."""
        if not any(id(each) in self._restarted for root in new for each in root.parameters()):
            return {}
        pairs = [
            (self._is_trained(root) != self._is_trained(old), _distance(root, old), at, name)
            for at, root in enumerate(new)
            for name, old in self.roots.items()
            if type(root) is type(old) and _shapes_of(root) == _shapes_of(old)
        ]
        found: dict[str, nn.Module] = {}
        for *_, at, name in sorted(pairs):
            if name not in found and not any(each is new[at] for each in found.values()):
                found[name] = new[at]
        return found

    def _is_trained(self, root: nn.Module) -> bool:
        return any(id(each) in self._trained for each in root.parameters())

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


def _has_weights(module: nn.Module) -> bool:
    return any(each.is_floating_point() for each in module.parameters())


def _shapes_of(root: nn.Module) -> list[tuple[str, torch.Size]]:
    return [(name, each.shape) for name, each in root.named_parameters() if is_plain(each)]


def _distance(new: nn.Module, old: nn.Module) -> float:
    pairs = zip(*(map(shard_of, filter(is_plain, root.parameters())) for root in (new, old)), strict=True)
    with unobserved():
        gaps = (
            (a.double() - b.to(a.device).double()).norm()
            for a, b in pairs
            if a.shape == b.shape and not is_flattened(a)
        )
        return sum(map(float, gaps))
