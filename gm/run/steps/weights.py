"""The tensors that a run trains or keeps from step to step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from gm.run.dispatch import unwatched
from gm.run.gathering import PIECE, gathered, is_flattened, is_sharded, shard_of, with_shard
from gm.run.model_parts import ModelParts
from gm.run.steps.made import OF_A_CLASS
from gm.run.stream import Values
from gm.tensors.kinds import holds_values, is_inexact


class Weights:
    """Those of the model, those of modules that the run makes, and the parameters of optimizers that none holds."""

    read_at_update = False  # whether gradients count as an optimizer gets them, and not as `backward` leaves them

    def __init__(self, parts: ModelParts) -> None:
        self._parts = parts
        self._adopted: dict[int, Tensor] = {}
        self._made: dict[str, Tensor] = {}
        self._kinds = Counter[str]()
        self.appear_late = parts.are_found_late
        self.have_optimizer = False

    def adopt(self, parameters: Iterable[Tensor]) -> None:
        known = set(map(id, self._parts.state().values()))
        self._adopted = {
            id(each): each
            for each in (*self._adopted.values(), *parameters)
            if id(each) not in known and not is_flattened(each)
        }

    def adopt_modules(self, roots: Iterable[nn.Module]) -> None:
        """Those that the run has made, such as an average of the weights. Each goes by its class."""
        known = set(map(id, self.all().values()))
        for root in roots:
            kind = type(root).__name__
            while kind + "'" * self._kinds[kind] in self._parts.roots:
                self._kinds[kind] += 1
            own = ModelParts({kind + "'" * self._kinds[kind]: root}).state().items()
            new = {name: tensor for name, tensor in own if id(tensor) not in known and is_inexact(tensor)}
            if new and self._kinds[kind] < OF_A_CLASS:
                self._kinds[kind] += 1
                self._made |= new
                known.update(map(id, new.values()))

    def all(self) -> dict[str, Tensor]:
        own = self._parts.state() | {f"parameter {at}": tensor for at, tensor in enumerate(self._adopted.values())}
        known = set(map(id, own.values())) if self._made else ()
        return own | {name: each for name, each in self._made.items() if name not in own and id(each) not in known}

    def compared(self) -> dict[str, Tensor]:
        """Those whose gradients and updates are compared."""
        return {name: tensor for name, tensor in self.all().items() if self.can_read(tensor)}

    def can_read(self, tensor: Tensor) -> bool:
        if self.appear_late and (is_sharded(tensor) or is_flattened(tensor) or hasattr(tensor, PIECE)):
            return not is_flattened(tensor) and torch.distributed.is_initialized()
        return holds_values(type(tensor)) and not tensor.is_nested

    def is_whole(self, tensor: Tensor) -> bool:
        return not is_sharded(tensor) and not hasattr(tensor, PIECE)

    def whole(self, tensor: Tensor, values: Values) -> Tensor:
        """All the values of one of them, or of its gradient."""
        own = values.of(shard_of(tensor))
        if self.is_whole(tensor):
            return own
        with unwatched(), torch.no_grad():
            return gathered(with_shard(tensor, own)) if is_sharded(tensor) else getattr(tensor, PIECE).whole(own)
