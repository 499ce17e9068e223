"""Last-bit changes of weights and inputs: in place and exactly undone, so that a model is never copied."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from gm.run.gathering import shard_of
from gm.run.stream import Interceptor
from gm.tensors import portable_rng
from gm.tensors.kinds import chunks_of, is_dense

_CHUNK = 1 << 18  # elements: the temporaries stay in the processor's cache
# Each dtype's integer twin, and its mantissa without the last bit and the first three. A number that has none of
# those bits is round, as 0, 1, 0.5 and infinity are: it is the same on every machine, and models test for it with ==.
_LAYOUTS = {
    torch.float16: (torch.int16, 2**7 - 2),
    torch.bfloat16: (torch.int16, 2**4 - 2),
    torch.float32: (torch.int32, 2**20 - 2),
    torch.float64: (torch.int64, 2**49 - 2),
}


@contextlib.contextmanager
def nudged(tensors: Iterable[Tensor], sample: int) -> Iterator[None]:
    """Flip the last bit of half the elements. Flipping the same bits again restores them."""
    flipped = []
    try:
        for number, chunk in enumerate(chunk for tensor in tensors for chunk in _chunks(tensor)):
            _flip(chunk, sample, number)
            flipped.append(chunk)
        yield
    finally:
        for number, chunk in enumerate(flipped):
            _flip(chunk, sample, number)


class NudgedLate(Interceptor):
    """The same for the weights that a pass makes itself."""

    def __init__(self, sample: int, spared: Collection[torch.dtype]) -> None:
        self._sample, self._spared = sample, spared

    def appear(self, tensors: Sequence[Tensor]) -> None:
        own = (shard_of(tensor) for tensor in tensors if tensor.dtype not in self._spared)
        for number, chunk in enumerate(chunk for tensor in own for chunk in _chunks(tensor)):
            _flip(chunk, self._sample, number)


def nudged_copy(tensor: Tensor, sample: int) -> Tensor:
    """Whole numbers held as floats, such as indices and counts, stay whole."""
    if not is_dense(tensor) or tensor.dtype not in (*_LAYOUTS, torch.complex64, torch.complex128):
        return tensor
    copy = tensor.clone()
    for number, chunk in enumerate(_chunks(copy)):
        _flip(chunk, sample, -1 - number)
    return copy if copy.is_complex() else torch.where(tensor.double().frac() == 0, tensor, copy)


def _chunks(tensor: Tensor) -> list[Tensor]:
    return [chunk for chunk in chunks_of(tensor, _CHUNK) if chunk.dtype in _LAYOUTS]


def _flip(chunk: Tensor, sample: int, number: int) -> None:
    word, middle = _LAYOUTS[chunk.dtype]
    start = (number * 7_919 + sample * 104_729) % _CHUNK  # primes, so that no two chunks get the same bits
    with torch.inference_mode(chunk.is_inference()):
        bits = chunk.view(word)
        bits ^= (bits & middle).clamp_(max=1).bitwise_and_(_coins(chunk.device, word)[start : start + len(chunk)])


@functools.cache
def _coins(device: torch.device, word: torch.dtype) -> Tensor:
    return torch.from_numpy((portable_rng.words("nudge", 2 * _CHUNK) >> 31).astype("int8")).to(device, word)
