"""Giving one set of inputs to sides that want other dtypes, devices or kinds of array."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from gm.run.inputs import Inputs
from gm.run.model_parts import ModelParts
from gm.tensors.arrays import as_array, from_array, is_array
from gm.tensors.tree import mapped


@dataclass(frozen=True)
class Given:
    """The user's inputs, with each array as a tensor."""

    inputs: object
    arrays: dict[str, Any]  # by path

    @classmethod
    def of(cls, inputs: object) -> Given:
        originals = {}

        def as_tensor(value: Any) -> Any:
            if not _can_be_given_back(value):
                return value
            tensor = from_array(value, "An input").clone()
            originals[id(tensor)] = value
            return tensor

        converted = mapped(as_tensor, inputs)
        tensors = Inputs.of(converted).tensors().items()
        return cls(converted, {path: originals[id(each)] for path, each in tensors if id(each) in originals})


@dataclass(frozen=True)
class Handing:
    words: str  # that complete "Given the inputs"
    change: Callable[[str, Tensor], Any] | None  # which is part of the pass, so that a cast loses no bits of a twin


def handings(given: Given, parts: ModelParts) -> Iterator[Handing]:
    """In the order of trying."""
    arrays, tensors = given.arrays, Inputs.of(given.inputs).tensors()

    def as_given(path: str, tensor: Tensor) -> Any:
        return as_array(tensor, arrays[path]) if path in arrays else tensor

    if arrays and not parts.roots:
        yield Handing("as they are", as_given)
    yield Handing("as tensors", None)
    weights = [each for each in parts.state().values() if isinstance(each, nn.Parameter) and each.is_floating_point()]
    if (most := max(weights, key=Tensor.numel, default=None)) is not None:
        if any(each.device != most.device for each in tensors.values()):
            yield Handing("on the device of its weights", lambda _, tensor: tensor.to(most.device))
        if any(each.is_floating_point() and each.dtype != most.dtype for each in tensors.values()):
            yield Handing("in the dtype of its weights", lambda _, tensor: _like(tensor, most))
    if arrays and parts.roots:
        yield Handing("as they are", as_given)
    elif tensors.keys() - arrays.keys() and not parts.roots:
        yield Handing("as NumPy arrays", lambda _, tensor: as_array(tensor))


def _like(tensor: Tensor, weight: Tensor) -> Tensor:
    return tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else tensor.dtype)


def _can_be_given_back(value: Any) -> bool:
    """A key of JAX's random numbers holds no numbers."""
    if isinstance(value, np.ndarray):
        return is_array(value) and (value.dtype.kind != "u" or value.dtype.itemsize == 1)
    is_foreign = is_array(value) and not isinstance(value, np.generic) and hasattr(value, "__array_namespace__")
    return is_foreign and str(value.dtype).startswith(("float", "bfloat", "complex", "int", "bool"))
