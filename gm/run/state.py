"""What a forward pass can change: the model's tensors and attributes, and the random generators."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gm.run.model_parts import ModelParts
from gm.tensors.kinds import is_dense

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class RandomState:
    device: torch.device
    states: dict[str, Any]

    @classmethod
    def capture(cls, device: torch.device) -> RandomState:
        states: dict[str, Any] = {
            "torch": torch.get_rng_state(),
            "Python": random.getstate(),
            "NumPy": np.random.get_state(),
        }
        if device.type != "cpu":
            states[f"torch's {device.type}"] = getattr(torch, device.type).get_rng_state(device)
        return cls(device, states)

    def restore(self) -> None:
        torch.set_rng_state(self.states["torch"])
        random.setstate(self.states["Python"])
        np.random.set_state(self.states["NumPy"])
        if self.device.type != "cpu":
            getattr(torch, self.device.type).set_rng_state(self.states[f"torch's {self.device.type}"], self.device)

    def advanced(self) -> list[str]:
        """The generators that have been drawn from since."""
        now = self.capture(self.device).states
        return [name for name, state in self.states.items() if not _same(state, now[name])]


class Attributes:
    """Which objects the modules' attributes, parameters and buffers are, as opposed to what values they hold."""

    def __init__(self, parts: ModelParts, *, plain: bool = True) -> None:
        modules = [module for module in parts.modules().values() if not isinstance(module, torch.jit.ScriptModule)]
        tables: list[dict[str, Any]] = [table for module in modules for table in (module._parameters, module._buffers)]
        self._tables = [(table, dict(table)) for table in (*tables, *(map(vars, modules) if plain else ()))]

    def restore(self) -> None:
        for table, saved in self._tables:
            table.clear()
            table.update(saved)


class ModelState:
    """The model's parameters and buffers at one moment.

    Parameters are large and rarely change, so unless `copy_parameters` is set they are only summed: a change to them
    is then seen, and cannot be undone.
    """

    def __init__(self, parts: ModelParts, *, copy_parameters: bool) -> None:
        self._parts = parts
        self._attributes = Attributes(parts, plain=False)
        self._tensors = parts.state()
        self._sums = _checksums(self._tensors)
        copied = (name for name, t in self._tensors.items() if copy_parameters or not isinstance(t, nn.Parameter))
        self._copies = {name: self._tensors[name].detach().clone() for name in copied if name in self._sums}
        self._grads = [(t, None if t.grad is None else t.grad.clone()) for t in self._tensors.values() if t.is_leaf]

    def changed(self) -> list[str]:
        now = _checksums(self._parts.state())
        return [name for name in self._sums | now if self._sums.get(name) != now.get(name)]

    def can_restore(self, name: str) -> bool:
        return name in self._copies or name not in self._sums

    def restore(self) -> None:
        self._attributes.restore()
        for name in self.changed():
            if name in self._copies:
                _overwrite(self._tensors[name], self._copies[name])
        for tensor, grad in self._grads:
            if tensor.grad is not None or grad is not None:
                tensor.grad = None if grad is None else grad.clone()


@contextlib.contextmanager
def placed(parts: ModelParts, device: torch.device | None, dtype: torch.dtype | None = None) -> Iterator[None]:
    """Move a model for a while, then give it its own tensors back. Closures and ties stay intact."""
    if device is None and dtype is None:
        yield
        return
    attributes = Attributes(parts)
    moved = []
    try:
        for tensor in parts.all_tensors():
            data = converted(tensor.data, device, dtype)
            if (data.device, data.dtype) != (tensor.device, tensor.dtype):
                moved.append((tensor, tensor.data, tensor.grad if tensor.is_leaf else None))
                _rebind(tensor, data, None)
        for module in parts.modules().values() if moved else ():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()
        yield
    finally:
        for tensor, data, grad in moved:
            _rebind(tensor, data, grad)
        attributes.restore()


def converted(tensor: Tensor, device: torch.device | None, dtype: torch.dtype | None, *, copy: bool = False) -> Tensor:
    """`dtype` applies to floating-point tensors, and float64 means complex128 for complex ones."""
    if dtype is not None and tensor.is_complex():
        dtype = torch.promote_types(dtype, torch.complex64)
    elif not tensor.is_floating_point():
        dtype = None
    return tensor.to(device or tensor.device, dtype or tensor.dtype, copy=copy)


def _rebind(tensor: Tensor, data: Tensor, grad: Tensor | None) -> None:
    tensor.data = data
    if tensor.is_leaf and (grad is not None or tensor.grad is not None):
        tensor.grad = grad


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    if (tensor.shape, tensor.dtype) == (values.shape, values.dtype) and tensor.is_contiguous():
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(values)
    else:
        tensor.data = values.clone()


def _checksums(tensors: dict[str, Tensor]) -> dict[str, tuple[torch.Size, int]]:
    """Sums of the bits, since a kernel or `.data` can write without raising a tensor's version."""
    sums: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if is_dense(tensor):
            data = torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()
            word = _WORDS[data.element_size()]
            sums.setdefault((data.device, word), {})[name] = data.view(word).sum(dtype=word)
    totals = {
        n: t for group in sums.values() for n, t in zip(group, torch.stack([*group.values()]).tolist(), strict=True)
    }
    return {name: (tensor.shape, totals[name]) for name, tensor in tensors.items() if name in totals}


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor):
        return torch.equal(first, second)
    if isinstance(first[1], np.ndarray):
        return first[2:] == second[2:] and bool((first[1] == second[1]).all())
    return bool(first == second)
