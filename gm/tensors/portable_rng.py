"""Random numbers that are the same on every machine: NumPy promises never to change PCG64's raw stream."""

from __future__ import annotations

import hashlib

import numpy as np
from numpy.typing import NDArray

_CHUNK = 1 << 18  # values: the twelve draws behind each normal one then stay in the cache


def words(stream: str, count: int) -> NDArray[np.uint32]:
    return _draw(_generator(stream), count)


def uniform(stream: str, count: int) -> NDArray[np.float32]:
    """Multiples of 2**-24 in [0, 1), which float32 holds exactly."""
    bits = words(stream, count)
    bits >>= 8
    values = bits.view(np.int32).astype(np.float32)
    values *= np.float32(2**-24)
    return values


def normal(stream: str, count: int) -> NDArray[np.float32]:
    """The sum of twelve uniform draws: close to normal within six deviations, and free of `log` and `cos`."""
    generator, values = _generator(stream), np.empty(count, np.float32)
    for start in range(0, count, _CHUNK):
        size = min(_CHUNK, count - start)
        total = (_draw(generator, 12 * size).reshape(size, 12) >> 12).sum(1, dtype=np.int64)
        values[start : start + size] = (total - 6 * (2**20 - 1)) * 2.0**-20
    return values


def _generator(stream: str) -> np.random.PCG64:
    return np.random.PCG64(int.from_bytes(hashlib.sha256(stream.encode()).digest()[:16], "little"))


def _draw(generator: np.random.PCG64, count: int) -> NDArray[np.uint32]:
    raw = generator.random_raw((count + 1) // 2)
    return raw.astype("<u8", copy=False).view("<u4")[:count].astype(np.uint32, copy=False)
