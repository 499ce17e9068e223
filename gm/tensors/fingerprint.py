"""Five numbers that stand for a tensor: its norm, and four projections on fixed random directions.

Last-bit noise moves them by about the norm times the machine epsilon. Any other change moves them by about its own
norm, even if it only swaps two elements. A hash could not tell the two apart.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from gm.schema import FINGERPRINT_SIZE
from gm.tensors import portable_rng
from gm.tensors.batches import SMALL
from gm.tensors.kinds import beside_float64, comparable, dense, is_dense, is_inexact

_WIDTH = 1_021  # a tensor is read as rows of this many elements; prime, so that they never line up with its own rows
_ROWS = 256  # at a time: 2 MB in float64
_PLAIN = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_GPU_CHUNKS = 32  # of so many rows at a time, where each launch has to be waited for
_LARGEST = 1e30  # masks reach float32's largest value, and their norm must still fit a float32
# Initialisers that go through `log` or `erfinv` differ by a few last bits between CPU kernels, and statistics that a
# case computes by a few more. Rounding weights to float16 moves a fingerprint by 2e-4.
_NOISE = 4e-6
_NOISE_16_BITS = 2e-4  # a last-bit change in float32 tips a few of the roundings to 16 bits


def fingerprint(tensor: Tensor, salt: int = 0) -> Tensor:
    """In float64, on the tensor's device if that has it."""
    return fingerprint_each(plain_values(tensor)[None], salt)[0]


def plain_values(tensor: Tensor) -> Tensor:
    """Dense, real and detached."""
    if type(tensor) is Tensor and tensor.dtype in _PLAIN and is_dense(tensor):
        return tensor.detach()
    data = comparable(dense(tensor.detach()))
    return torch.view_as_real(data.resolve_conj()) if data.is_complex() else data


def fingerprint_each(tensors: Tensor, salt: int = 0) -> Tensor:
    """Of each along the first axis of plain values."""
    flat = beside_float64(tensors).reshape(len(tensors), tensors[0].numel())
    if flat.shape[1] > SMALL:
        return _of_large(flat, salt)
    values = bounded(flat.double())
    weights = _written_out(values.device, salt)[:, : values.shape[1]]
    return torch.cat([_norms(values), values @ weights.T], 1)


def _of_large(flat: Tensor, salt: int) -> Tensor:
    across, _ = _directions(flat.device)
    count, height = len(flat), _ROWS * (1 if flat.is_cpu else _GPU_CHUNKS)
    rows = across.new_empty(count, min(height, -(-flat.shape[1] // _WIDTH)), _WIDTH)
    norms, columns = across.new_zeros(count, 1), across.new_zeros(count, FINGERPRINT_SIZE - 1, _WIDTH)
    for number, chunk in enumerate(flat.split(height * _WIDTH, 1)):
        rows = rows[:, : -(-chunk.shape[1] // _WIDTH)]
        values = rows.flatten(1)
        values[:, : chunk.shape[1]].copy_(chunk)
        values[:, chunk.shape[1] :].zero_()
        own = _norms(values) if flat.is_cpu else None  # looking at it would make a GPU wait
        if own is None or not float(own.max()) < _LARGEST:
            own = _norms(bounded(values, out=values))
        norms.hypot_(own)
        columns.baddbmm_(_down(flat.device, salt, number * height, rows.shape[1]).expand(count, -1, -1), rows)
    return torch.cat([norms, columns.mul_(across.T).sum(2)], 1)


@functools.lru_cache(maxsize=128)  # up to 256 kB each
def _down(device: torch.device, salt: int, start: int, count: int) -> Tensor:
    """The weights of so many rows."""
    _, down = _directions(device)
    firsts = ((first + salt * _WIDTH) % (len(down) - _ROWS) for first in range(start, start + count, _ROWS))
    with torch.inference_mode(False):
        return torch.cat([down.narrow(0, first, _ROWS) for first in firsts])[:count].T


def _norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True)


def bounded(values: Tensor, *, out: Tensor | None = None) -> Tensor:
    """With finite values only. -inf is a mask and becomes 0, while NaN and inf are faults and become huge."""
    return torch.nan_to_num(values, _LARGEST, _LARGEST, 0.0, out=out).clamp_(-_LARGEST, _LARGEST)


def random_weights(stream: str, *shape: int) -> Tensor:
    """For projections, in float64 on the CPU: of either sign, never near 0, and of variance 1."""
    values = torch.from_numpy(portable_rng.uniform(stream, math.prod(shape))).double().view(shape) - 0.5
    return (2 * values + values.sign() / 2) / (13 / 12) ** 0.5


@functools.lru_cache(maxsize=32)  # 1 MB each
def _written_out(device: torch.device, salt: int) -> Tensor:
    """The weight of each element of a small tensor."""
    across, _ = _directions(device)
    with torch.inference_mode(False), torch.no_grad():
        return (_down(device, salt, 0, SMALL // _WIDTH).T[:, None] * across).flatten(0, 1).T.contiguous()


def fingerprints(values: Mapping[str, object]) -> Tensor:
    """One float32 row for each value. A value that has no last-bit noise gets a hash, marked by a negative norm."""
    rows = [_row(value) for value in values.values()]
    return torch.stack(rows) if rows else torch.zeros(0, FINGERPRINT_SIZE, dtype=torch.float32, device="cpu")


def change(now: Tensor, before: Tensor) -> float:
    """How much a tensor changed, as a share of its norm. Infinite for one that has to be exact."""
    if now[0] < 0 or before[0] < 0:
        return 0.0 if torch.equal(now, before) else float("inf")
    moved = float((now.double() - before.double()).square().mean().sqrt())
    return moved / max(float(before[0]), float(now[0])) if moved else 0.0


def is_noise(amount: float, value: object) -> bool:
    short = isinstance(value, Tensor) and value.is_floating_point() and value.element_size() <= 2
    return amount <= (_NOISE_16_BITS if short else _NOISE)


def _row(value: object) -> Tensor:
    if isinstance(value, float):
        value = torch.tensor(value, dtype=torch.float64, device="cpu")
    if isinstance(value, Tensor) and (is_inexact(value) or value.is_quantized):
        return fingerprint(value).cpu().float()
    if isinstance(value, Tensor):
        data = comparable(dense(value)).long().cpu().contiguous().numpy().astype("<i8").tobytes()
    else:
        data = repr(value).encode()
    digest = hashlib.sha256(data).digest()
    return torch.tensor(
        [-1, *(int.from_bytes(digest[3 * i : 3 * i + 3], "little") for i in range(FINGERPRINT_SIZE - 1))], device="cpu"
    ).float()


@functools.cache
def _directions(device: torch.device) -> tuple[Tensor, Tensor]:
    """Weights across a row and down the rows."""
    with torch.inference_mode(False):
        across = random_weights("fingerprint across", _WIDTH, FINGERPRINT_SIZE - 1)
        down = random_weights("fingerprint down", 65_537, FINGERPRINT_SIZE - 1)
        return across.to(device), down.to(device)
