"""How many draws a generator has made since it was seeded.

Each portable draw moves the real generator a step on, and the count is looked up by the generator's state. It thus
follows whatever the model does to that state: seeding, copying, `fork_rng`, or a checkpoint's second forward pass.

The count starts at 0 with each pass and each `manual_seed`, and the global generators of all devices count as one.
"""

from __future__ import annotations

import hashlib

import torch

_USED = 1 << 32  # where the count starts for a generator of the user's that has drawn before the pass


class Positions:
    def __init__(self) -> None:
        self._counts: dict[bytes, int] = {}

    def of(self, generator: torch.Generator) -> int:
        """How far it had come before the pass is not portable: torch versions build a model with other draws."""
        known = self._counts.get(_state(generator))
        if known is not None:
            return known
        return 0 if generator is torch.default_generator or is_fresh(generator) else _USED

    def advance(self, generator: torch.Generator, count: int) -> None:
        torch.empty(1, dtype=torch.int64, device=generator.device).random_(generator=generator)
        self._counts[_state(generator)] = count


def is_fresh(generator: torch.Generator) -> bool:
    """Whether it has drawn nothing since it was seeded."""
    return _state(generator) == _state(torch.Generator(generator.device).manual_seed(generator.initial_seed()))


def _state(generator: torch.Generator) -> bytes:
    return hashlib.sha256(generator.get_state().numpy().tobytes()).digest()
