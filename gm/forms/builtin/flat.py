"""A model as a module from tensors to tensors, which is all that an exported graph can be."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gm.forms.builtin.wrapping import as_module
from gm.forms.source import Model
from gm.run.inputs import Inputs
from gm.tensors.tree import mapped

_TRACED_NUMBERS = {"SymBool": torch.bool, "SymInt": torch.int64, "SymFloat": torch.float64}  # what `item()` gives


class _Slot:
    """No dataclass, which a walk of the output would take apart."""

    def __init__(self, index: int, *, is_number: bool) -> None:
        self.index, self.is_number = index, is_number

    def taken_from(self, found: Sequence[Tensor]) -> Any:
        return found[self.index].item() if self.is_number else found[self.index]


@dataclass(eq=False)
class _Nesting:
    """Apart from the module, since an exporter undoes what `forward` assigns to one."""

    inputs: Inputs
    output: Any = None


class Flat(nn.Module):
    """The nesting of the inputs is given, and that of the output is learnt while the exporter traces it."""

    def __init__(self, model: Model, inputs: object) -> None:
        super().__init__()
        self.model = as_module(model)
        self.training = self.model.training
        self._nesting = _Nesting(Inputs.of(inputs))

    @property
    def example(self) -> tuple[Tensor, ...]:
        return tuple(self._nesting.inputs.tensors().values())

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        by_path, found = dict(zip(self._nesting.inputs.tensors(), tensors, strict=True)), list[Tensor]()
        inputs = self._nesting.inputs.map(lambda path, _: by_path[path])

        def slot(leaf: Any) -> Any:
            dtype = _TRACED_NUMBERS.get(type(leaf).__name__)
            if dtype is None and not isinstance(leaf, Tensor):
                return leaf
            found.append(torch.scalar_tensor(leaf, dtype=dtype) if dtype else leaf)
            return _Slot(len(found) - 1, is_number=dtype is not None)

        self._nesting.output = mapped(slot, self.model(*inputs.args, **inputs.kwargs))
        return tuple(found)

    def nested(self, graph: Model) -> Model:
        """The exported graph as a callable with the model's own inputs and output."""
        template = self._nesting.output

        def call(*args: Any, **kwargs: Any) -> Any:
            found: Sequence[Tensor] = graph(*Inputs(args, kwargs).tensors().values())
            return mapped(lambda leaf: leaf.taken_from(found) if isinstance(leaf, _Slot) else leaf, template)

        return call
