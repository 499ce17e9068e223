"""How many draws a generator has made since it was seeded.

Each portable draw moves the real generator a step on, and the count is looked up by the generator's state. It thus
follows whatever the model does to that state: seeding, copying, `fork_rng`, or a checkpoint's second forward pass.
"""

from __future__ import annotations

import hashlib

import torch


class Positions:
    def __init__(self) -> None:
        self._counts: dict[bytes, int] = {}

    def of(self, generator: torch.Generator) -> int:
        """A generator counts from 0 where the pass finds it, since torch versions build a model with other draws."""
        return self._counts.get(_state(generator), 0)

    def advance(self, generator: torch.Generator, count: int) -> None:
        torch.empty(1, dtype=torch.int64, device=generator.device).random_(generator=generator)
        self._counts[_state(generator)] = count


def is_fresh(generator: torch.Generator) -> bool:
    """Whether it has drawn nothing since it was seeded."""
    return _state(generator) == _state(torch.Generator(generator.device).manual_seed(generator.initial_seed()))


def _state(generator: torch.Generator) -> bytes:
    return hashlib.sha256(generator.get_state().numpy().tobytes()).digest()
