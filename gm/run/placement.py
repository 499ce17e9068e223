"""Moving a model to another device or dtype for a while, without copying the model itself."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from gm.run.blame import theirs
from gm.run.model_parts import ModelParts
from gm.run.state import Attributes
from gm.run.state.tensors import version_of


@contextlib.contextmanager
def placed(
    parts: ModelParts, device: torch.device | None, change: Callable[[Tensor], Tensor] | None = None
) -> Iterator[None]:
    """Move a model for a while, then give it its own tensors back. Closures and ties stay intact."""
    if device is None and change is None:
        yield
        return
    attributes, reach = Attributes(parts), parts.reach()
    moved: list[tuple[Tensor, Tensor, Tensor | None]] = []
    try:
        for wrapper in parts.wrappers() if device else ():  # it only has to name the device of what it wraps
            moved.append((wrapper, wrapper.data, None))
            _rebind(wrapper, theirs(wrapper.data.to, device), None)
        for tensor in parts.all_tensors(reach):
            own = tensor.data
            stays = device is None or (id(tensor) in reach.on_host and own.device.type == "cpu")
            data = own if stays else theirs(own.to, device)
            data = change(data) if change else data
            if data is not own:
                moved.append((tensor, tensor.data, tensor.grad if tensor.is_leaf else None))
                grad = moved[-1][2]  # a pass may add to it
                _rebind(tensor, data, None if grad is None else grad.to(data.device, data.dtype))
        if moved:
            _flatten_rnns(parts)
        yield
    finally:
        for tensor, data, grad in moved:
            _rebind(tensor, data, grad)
        attributes.restore()


@contextlib.contextmanager
def visiting(parts: ModelParts, device: torch.device, home: torch.device) -> Iterator[None]:
    """Move a borrowed model for a while, and bring home what passes have changed: counters, statistics and weights."""
    before = parts.all_tensors(parts.reach())
    known, places = set(map(id, before)), [tensor.device for tensor in before]
    with placed(parts, device):
        versions = [version_of(tensor) for tensor in before]
        yield
        attributes, changed = Attributes(parts), []
        for tensor, place, version in zip(before, places, versions, strict=True):
            is_untouched = isinstance(tensor, nn.Parameter) and version_of(tensor) == version and tensor.grad is None
            if tensor.device != place and not is_untouched:
                changed.append((tensor, tensor.data.to(place), tensor.grad if tensor.is_leaf else None))
        made = [tensor for tensor in parts.all_tensors(parts.reach()) if id(tensor) not in known]
    attributes.restore()
    changed += [(tensor, tensor.data.to(home), None) for tensor in made if tensor.device == device and tensor.is_leaf]
    for tensor, data, grad in changed:
        _rebind(tensor, data, None if grad is None else grad.to(data.device))
    if changed:
        _flatten_rnns(parts)


def _flatten_rnns(parts: ModelParts) -> None:
    for module in parts.modules().values():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def _rebind(tensor: Tensor, data: Tensor, grad: Tensor | None) -> None:
    theirs(setattr, tensor, "data", data)
    if tensor.is_leaf and (grad is not None or tensor.grad is not None):
        tensor.grad = grad
