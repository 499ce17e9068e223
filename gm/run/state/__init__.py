"""What a pass can change, and putting it back. A new kind of state is one class, and one entry in `State.capture`."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from gm.run.model_parts import ModelParts
from gm.run.reach import Reach
from gm.run.state.generators import GlobalRandom, PrivateRandom
from gm.run.state.objects import Arrays, Attributes, Containers, Variables
from gm.run.state.saved import Impurity, Saved
from gm.run.state.tensors import Tensors

__all__ = ["Attributes", "GlobalRandom", "Impurity", "Saved", "State", "Tensors"]


@dataclass(frozen=True)
class State:
    kinds: tuple[Saved, ...]
    tensors: Tensors | None
    generators: PrivateRandom
    shared: tuple[Containers, Variables]  # the kinds that an import can change

    @classmethod
    def capture(cls, parts: ModelParts, reach: Reach, device: torch.device, tensors: Tensors | None) -> State:
        generators = PrivateRandom(reach.generators)
        shared = Containers(reach.containers), Variables(reach.variables)
        objects = Attributes(parts), *shared, Arrays(reach.arrays)
        return cls((*objects, *filter(None, [tensors]), generators, GlobalRandom(device)), tensors, generators, shared)

    def impurities(self) -> list[Impurity]:
        return [found for kind in self.kinds if (found := kind.impurity())]

    def restore(self, *, tensors: bool = True) -> None:
        """Finding the tensors that changed reads all weights, so it is left out for a model that changes none."""
        for kind in self.kinds:
            if tensors or kind is not self.tensors:
                kind.restore()
