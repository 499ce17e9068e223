"""What a pass can change, and putting it back. A new kind of state is one class, and one entry in `State.capture`."""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from gm.run.model_parts import ModelParts
from gm.tensors.kinds import is_dense

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Impurity:
    """A change that a pass made, and that a case has to allow."""

    word: Literal["stateful", "random"]
    names: list[str]  # of parameters and buffers, or of random generators


class Saved(Protocol):
    """One kind of state at one moment."""

    def impurity(self) -> Impurity | None:
        """What has changed since, if a change of this kind needs a waiver."""

    def restore(self) -> None: ...


@dataclass(frozen=True)
class State:
    kinds: tuple[Saved, ...]
    tensors: Tensors | None

    @classmethod
    def capture(cls, parts: ModelParts, device: torch.device, tensors: Tensors | None) -> State:
        return cls((Attributes(parts), *filter(None, [tensors]), GlobalRandom(device)), tensors)

    def impurities(self) -> list[Impurity]:
        return [found for kind in self.kinds if (found := kind.impurity())]

    def restore(self, *, tensors: bool = True) -> None:
        """Finding the tensors that changed reads all weights, so it is left out for a model that changes none."""
        for kind in self.kinds:
            if tensors or kind is not self.tensors:
                kind.restore()


class GlobalRandom:
    """The generators that torch, NumPy and Python draw from unless they are given another."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._states = self._read()

    def impurity(self) -> Impurity | None:
        now = self._read()
        advanced = [name for name, state in self._states.items() if not _same(state, now[name])]
        return Impurity("random", advanced) if advanced else None

    def restore(self) -> None:
        torch.set_rng_state(self._states["torch"])
        random.setstate(self._states["Python"])
        np.random.set_state(self._states["NumPy"])
        if (kind := self._device.type) != "cpu":
            getattr(torch, kind).set_rng_state(self._states[f"torch's {kind}"], self._device)

    def _read(self) -> dict[str, Any]:
        states = {"torch": torch.get_rng_state(), "Python": random.getstate(), "NumPy": np.random.get_state()}
        if (kind := self._device.type) != "cpu":
            states[f"torch's {kind}"] = getattr(torch, kind).get_rng_state(self._device)
        return states


class Attributes:
    """Which objects the modules' attributes, parameters and buffers are, as opposed to what values they hold.

    A table that a module caches on its first call is thus made anew by each pass, in that pass's own dtype.
    """

    def __init__(self, parts: ModelParts) -> None:
        modules = [module for module in parts.modules().values() if not isinstance(module, torch.jit.ScriptModule)]
        built = [module for module in modules if not isinstance(module, nn.modules.lazy.LazyModuleMixin)]
        tables: list[dict[str, Any]] = [table for module in modules for table in (module._parameters, module._buffers)]
        self._tables = [(table, dict(table)) for table in (*tables, *map(vars, built))]

    def impurity(self) -> None:
        return None

    def restore(self) -> None:
        for table, saved in self._tables:
            table.clear()
            table.update(saved)


class Tensors:
    """The values of the model's parameters and buffers, and their gradients.

    Parameters are large and rarely change, so unless `copy_parameters` is set they are only summed: a change to them
    is then seen, and cannot be undone.
    """

    def __init__(self, parts: ModelParts, *, copy_parameters: bool) -> None:
        self._parts = parts
        self._tensors = parts.named_tensors()
        self._sums = _checksums(self._tensors)
        copied = (name for name, t in self._tensors.items() if copy_parameters or not isinstance(t, nn.Parameter))
        self._copies = {name: self._tensors[name].detach().clone() for name in copied if name in self._sums}
        self._grads = [(t, None if t.grad is None else t.grad.clone()) for t in self._tensors.values() if t.is_leaf]

    def impurity(self) -> Impurity | None:
        changed = self._changed()
        return Impurity("stateful", changed) if changed else None

    def lost(self) -> set[str]:
        """The tensors whose first values a pass has overwritten for good."""
        return {name for name in self._changed() if name in self._sums and name not in self._copies}

    def restore(self) -> None:
        for name in self._changed():
            if name in self._copies:
                _overwrite(self._tensors[name], self._copies[name])
        for tensor, grad in self._grads:
            if tensor.grad is not None or grad is not None:
                tensor.grad = None if grad is None else grad.clone()

    def _changed(self) -> list[str]:
        now = _checksums(self._parts.named_tensors())
        return [name for name in self._sums | now if self._sums.get(name) != now.get(name)]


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
