"""Moving float64 values by about the last bit of float32, which is how far equal code may move them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gm.tensors import portable_rng
from gm.tensors.kinds import chunks_of, has_float_memory, widened

LAST_BIT = 2.0**-23  # of float32
_CHUNK, _CPU_CHUNK = 1 << 18, 1 << 16  # elements at a time. On a CPU the temporaries then stay in the cache


class Nudge:
    """Moves each element of a float64 tensor by up to `size` of itself, in place.

    Multiples of 1/8 stay, as 0, 1, 0.5 and a mask's -1e9 are: they are the same in every dtype and on every machine.
    """

    def __init__(self, sample: int, size: float = LAST_BIT, *, spares_round: bool = True) -> None:
        self._spares_round = spares_round
        self._size, self._count = size, sample * 104_729  # primes, so that no two chunks get the same numbers

    def __call__(self, tensor: Tensor) -> Tensor:
        spread, one = _spread(tensor.device)
        for chunk in chunks_of(tensor, _CPU_CHUNK if tensor.is_cpu else _CHUNK):
            self._count += 7_919
            moves = (chunk * 8).frac_().sign_() if self._spares_round else torch.ones_like(chunk)  # 0 for NaN
            steps = spread.narrow(0, self._count % _CHUNK, len(chunk))
            chunk.mul_(torch.addcmul(one, moves, steps, value=self._size, out=moves))
        return tensor


@dataclass(frozen=True)
class Perturbation:
    """A nudge of weights and inputs in their own dtypes, as a value that can be sent to another process."""

    sample: int
    size: float

    def change(self) -> Callable[[Tensor], Tensor]:
        """The same changes each time, for tensors that are given in the same order."""
        nudge = Nudge(self.sample, self.size)

        def move(tensor: Tensor) -> Tensor:
            if not has_float_memory(tensor):
                return tensor
            return nudge(widened(tensor.detach()).clone()).to(tensor.device, tensor.dtype)

        return move


@functools.cache
def _spread(device: torch.device) -> tuple[Tensor, Tensor]:
    """Numbers between -1 and 1, and a 1."""
    numbers = (torch.from_numpy(portable_rng.uniform("nudge", 2 * _CHUNK)).double() * 2 - 1).to(device)
    return numbers, numbers.new_ones(())
