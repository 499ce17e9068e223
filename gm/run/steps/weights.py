"""The tensors that a run trains or keeps from step to step."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from gm.run.model_parts import ModelParts
from gm.tensors.kinds import holds_values


class Weights:
    """Those of the model, and the parameters of optimizers that it does not hold, such as master copies."""

    read_at_update = False  # whether gradients count as an optimizer gets them, and not as `backward` leaves them

    def __init__(self, parts: ModelParts) -> None:
        self._parts = parts
        self._adopted: dict[int, Tensor] = {}
        self.appear_late = parts.are_found_late

    def adopt(self, parameters: Iterable[Tensor]) -> None:
        known = set(map(id, self._parts.state().values()))
        self._adopted = {id(each): each for each in (*self._adopted.values(), *parameters) if id(each) not in known}

    def all(self) -> dict[str, Tensor]:
        return self._parts.state() | {f"parameter {at}": tensor for at, tensor in enumerate(self._adopted.values())}

    def compared(self) -> dict[str, Tensor]:
        """Those whose gradients and updates are compared."""
        return {name: tensor for name, tensor in self.all().items() if self.can_read(tensor)}

    def can_read(self, tensor: Tensor) -> bool:
        return holds_values(type(tensor)) and not tensor.is_nested

    def whole(self, tensor: Tensor) -> Tensor:
        """All of one of them, or of its gradient."""
        return tensor
