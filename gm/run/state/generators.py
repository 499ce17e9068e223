"""Random generators: the global ones, which a case has to allow, and the user's own, which it need not."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gm.run.draws.positions import is_fresh
from gm.run.state.saved import Impurity


def seed_globals(seed: int = 0) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class GlobalRandom:
    """The generators that torch, NumPy and Python draw from unless they are given another."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._arguments = () if device.type == "mps" else (device,)  # there is one, and before 2.4 it cannot be named
        self._states = self._read()

    def impurity(self) -> Impurity | None:
        now = self._read()
        advanced = [name for name, state in self._states.items() if not _same(state, now[name])]
        return Impurity("random", advanced) if advanced else None

    def restore(self) -> None:
        torch.set_rng_state(self._states["torch"])
        random.setstate(self._states["Python"])
        np.random.set_state(self._states["NumPy"])
        if (state := self._states.get(f"torch's {self._device.type}")) is not None:
            getattr(torch, self._device.type).set_rng_state(state, *self._arguments)

    def _read(self) -> dict[str, Any]:
        states = {"torch": torch.get_rng_state(), "Python": random.getstate(), "NumPy": np.random.get_state()}
        kind = self._device.type
        if kind != "cpu" and hasattr(getattr(torch, kind, None), "get_rng_state"):  # 1.13 has no `torch.mps`
            states[f"torch's {kind}"] = getattr(torch, kind).get_rng_state(*self._arguments)
        return states


class PrivateRandom:
    """Generators of torch, NumPy and Python that the model or its inputs hold, by path."""

    def __init__(self, generators: Mapping[str, Any]) -> None:
        self._generators = generators
        self._states = {path: _state_of(generator) for path, generator in generators.items()}
        self._seeds = {path: _seed_of(generator) for path, generator in generators.items()}

    def impurity(self) -> None:
        return None

    def seeds_used(self) -> dict[str, str]:
        """The seed of each generator that has drawn since."""
        return {path: self._seeds[path] for path in self._advanced()}

    def restore(self) -> None:
        for path in self._advanced():
            _set_state(self._generators[path], self._states[path])

    def _advanced(self) -> list[str]:
        return [path for path, each in self._generators.items() if not _same(self._states[path], _state_of(each))]


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, (torch.Generator, np.random.RandomState)):
        return generator.get_state() if isinstance(generator, torch.Generator) else generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, (torch.Generator, np.random.RandomState)):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def _seed_of(generator: Any) -> str:
    """NumPy and Python do not keep the seed, so a hash of their state stands for it. torch's differs by device."""
    if isinstance(generator, torch.Generator):
        return str(generator.initial_seed()) + ("" if is_fresh(generator) else ", after earlier draws")
    return hashlib.sha256(repr(_plain(_state_of(generator))).encode()).hexdigest()


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return [_plain(item) for item in state.values()]
    if isinstance(state, tuple) and isinstance(state[1], np.ndarray):
        return [_plain(item) for item in state]
    return state.tolist() if isinstance(state, np.ndarray) else state


def _same(first: Any, second: Any) -> bool:
    return torch.equal(first, second) if isinstance(first, Tensor) else bool(_plain(first) == _plain(second))
