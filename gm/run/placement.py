"""Moving a model to another device or dtype for a while, without copying the model itself."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from gm.run.model_parts import ModelParts
from gm.run.state import Attributes


@contextlib.contextmanager
def placed(
    parts: ModelParts, device: torch.device | None, change: Callable[[Tensor], Tensor] | None = None
) -> Iterator[None]:
    """Move a model for a while, then give it its own tensors back. Closures and ties stay intact."""
    if device is None and change is None:
        yield
        return
    attributes, reach = Attributes(parts), parts.reach()
    moved = []
    try:
        for tensor in parts.all_tensors(reach):
            own = tensor.data
            stays = device is None or (id(tensor) in reach.on_host and own.device.type == "cpu")
            data = own if stays else own.to(device)
            data = change(data) if change else data
            if data is not own:
                moved.append((tensor, tensor.data, tensor.grad if tensor.is_leaf else None))
                grad = moved[-1][2]  # a pass may add to it
                _rebind(tensor, data, None if grad is None else grad.to(data.device, data.dtype))
        for module in parts.modules().values() if moved else ():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()
        yield
    finally:
        for tensor, data, grad in moved:
            _rebind(tensor, data, grad)
        attributes.restore()


def _rebind(tensor: Tensor, data: Tensor, grad: Tensor | None) -> None:
    tensor.data = data
    if tensor.is_leaf and (grad is not None or tensor.grad is not None):
        tensor.grad = grad
