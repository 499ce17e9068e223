"""From noise to a bound. docs/reference/tolerance.md explains the method; benchmarks/sweep measures it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gm.compare.slices import largest_below, packed, slice_counts, slice_maxima
from gm.key import Precision
from gm.schema import Bound, Tolerance
from gm.tensors.kinds import widened

# Healthy drift at strict fp32 is mostly 1 to 3 times the distance from float64. It reaches 21 times in cuDNN's RNNs.
FINE_FACTOR = 32
# Rounding to 16 bits or TF32 is predicted within a factor of 2 by largest element, since no kernel adds much to it.
COARSE_FACTOR = 3
_FINE_FLOOR = 16  # machine epsilons: about torch.testing's rtol for float32
_COARSE_FLOOR = 2  # machine epsilons: two results can each be one rounding away from the truth
_SIXTEEN_BIT_NOISE = 2**-15  # of the largest element: above any float32 noise, and below one 16-bit rounding
_AUTOCAST = {"fp16": torch.float16, "bf16": torch.bfloat16}

_SMALL_MARGIN = 2  # the line for small elements rests on fewer of them, so it gets more room
_SMALL_GAIN = 2.0  # octaves that this line must gain on average before it is used
_SMALL_MAX_RTOL = 0.5  # beyond this a relative limit no longer tells a value from zero
_GAP = 6  # empty octaves that set apart the values of a mask, such as -1e4, from the rest
MASK_SIZE = 1e3  # the smallest masks in use are -1e4; real logits stay below 1e3

_SLICE_SAMPLES = 8  # of noise: one more draw exceeds 32 times the largest of so many once in 1e11
_MOST_SLICES = 2_048  # of an axis, so that a bound takes a few kB at most
_LOCAL_FLOOR = 1e-12  # of a tensor's RMS: some thousand float64 roundings, for slices that no probe moved

# For values that gm cannot run again, as multiples of their RMS. See "Values only" in docs/reference/tolerance.md.
DEFAULT_SHARE: dict[Precision, float] = {"fp32": 1e-4, "tf32": 2e-2, "fp16": 3e-2, "bf16": 2e-1}
_DEFAULT_FLOAT64 = 1e-10  # the float32 figure, times the ratio of the epsilons, with room for library functions


@dataclass(frozen=True)
class Error:
    """How far one probe moved each element. `coarse` probes round to fewer bits than float32."""

    probe: str
    coarse: bool
    values: Tensor
    scale: float = 1.0  # multiplies what this probe needs of a limit


@dataclass(frozen=True)
class Calibration:
    precision: Precision
    measured: bool = True  # False for values that gm cannot run again
    rounds_itself: bool = False  # the model computes in 16 bits by its own choice
    singles: bool = True  # the model computes in float32 somewhere, so a float64 output is no finer than that
    exact_rows: bool = False  # no row of a table may differ, tied or not
    local: bool = False  # each row, column and channel gets a limit of its own
    python_floats: bool = False  # their dtype says nothing of how finely they were computed
    least: float = 0.0  # no absolute limit is lower

    def bound(self, expected: Tensor, errors: Sequence[Error], *, fit_small: bool = True) -> Bound:
        size = widened(expected).abs().reshape(-1)
        finite = size.isfinite()
        size = size[finite]
        if not self.measured:
            share = self.default_share(expected)
            rtol = max(share, torch.finfo(expected.dtype).eps)  # one step of float8 can be more than the share
            return Bound(rtol, _rounded(share * _rms(_without_mask(size)) + _tiniest(expected.dtype)))
        need, noise = torch.zeros_like(size), dict[str, float]()
        for error in errors if len(size) else ():
            values = error.values.reshape(-1)[finite].nan_to_num(0.0, 0.0)
            largest = float(values.max())
            factor = self.factor(expected.dtype, error.coarse, largest / (float(size.max()) or 1))
            need = torch.maximum(need, factor * error.scale * values)
            noise[error.probe] = max(noise.get(error.probe, 0.0), _rounded(largest))
        rtol = self.floor(expected.dtype)
        least = _LOCAL_FLOOR * _rms(_without_mask(size)) if self.local else rtol / 2 * _small_scale(size)
        least = max(self.least, least + _tiniest(expected.dtype))
        excess = need - rtol * size
        atol = max(least, float(excess.max()) if len(size) else 0.0)
        small = _fit_small(size, need, Tolerance(rtol, atol), least) if fit_small else None
        slices: tuple[bytes, ...] = ()
        if self.local and len(size):
            spread = excess.new_zeros(len(finite)).masked_scatter_(finite, excess).view(expected.shape)
            slices = _local_limits(spread, len(errors), least, _rounded(atol))
        return Bound(_rounded(rtol), _rounded(atol), small, noise, slices)

    def factor(self, dtype: torch.dtype, coarse: bool, relative_noise: float) -> int:
        sixteen = _is_short(dtype) or (self.rounds_itself and relative_noise > _SIXTEEN_BIT_NOISE)
        return COARSE_FACTOR if coarse or sixteen else FINE_FACTOR

    def floor(self, dtype: torch.dtype) -> float:
        """The least relative limit of a dtype. Under autocast any output may come out in 16 bits."""
        kinds = [dtype, _AUTOCAST.get(self.precision, torch.float32 if self.singles else dtype)]
        return max(torch.finfo(kind).eps * (_COARSE_FLOOR if _is_short(kind) else _FINE_FLOOR) for kind in kinds)

    def default_share(self, expected: Tensor) -> float:
        share = DEFAULT_SHARE[self.precision]
        if _is_short(expected.dtype):
            return max(share, DEFAULT_SHARE["fp16" if expected.dtype == torch.float16 else "bf16"])
        is_double = self.precision == "fp32" and not self.python_floats and _is_truly_double(expected)
        return _DEFAULT_FLOAT64 if is_double else share


def mask_threshold(tensor: Tensor) -> float:
    """The size from which values are those of a mask: huge, all alike and far from the rest. Else infinity."""
    threshold, top = math.inf, largest_below(tensor, math.inf)
    while top >= MASK_SIZE and 0 < (rest := largest_below(tensor, top / 2)) < top / 2**_GAP:
        threshold, top = top / 2, rest
    return threshold


def _local_limits(need: Tensor, samples: int, least: float, atol: float) -> tuple[bytes, ...]:
    counts = slice_counts(need.shape, math.ceil(_SLICE_SAMPLES / max(samples, 1)))
    maxima = slice_maxima(need.shape, [min(count, _MOST_SLICES) for count in counts], need.__getitem__)
    return tuple(packed(np.maximum(line, least), atol) for line in maxima)


def _fit_small(size: Tensor, need: Tensor, first: Tolerance, least: float) -> Tolerance | None:
    """A steeper line from a lower start that still covers every element's noise, if that is much tighter.

    Each octave of magnitudes has one vote, so a few small elements count as much as many large ones.
    """
    nonzero = size > 0
    if not nonzero.any():
        return None
    octave = torch.frexp(size[nonzero]).exponent.long()
    lowest = int(octave.min())
    peak = size.new_full((int(octave.max()) - lowest + 1,), -1.0)
    np.maximum.at(peak.numpy(), (octave - lowest).numpy(), _SMALL_MARGIN * need[nonzero].numpy())
    edge = torch.exp2(torch.arange(len(peak), dtype=torch.float64) + lowest - 1)[peak >= 0]
    peak = peak[peak >= 0]
    at_zero = max(least, _SMALL_MARGIN * float(need[~nonzero].max()) if not nonzero.all() else 0.0)
    before = first.atol + first.rtol * edge
    best, most, rtol = None, _SMALL_GAIN, first.rtol
    while rtol <= _SMALL_MAX_RTOL:
        atol = max(at_zero, float((peak - rtol * edge).max()))
        gain = float(torch.log2(before / (atol + rtol * edge)).clamp(min=0).mean())
        if gain > most:
            best, most = Tolerance(_rounded(rtol), _rounded(atol)), gain
        rtol *= 2
    return best


def _small_scale(size: Tensor) -> float:
    """The median of the lowest group of magnitudes, which huge elements cannot move however many they are."""
    nonzero = size[size > 0]
    if not len(nonzero):
        return 0.0
    gaps = _gaps(nonzero)
    return float((nonzero[nonzero < gaps[0]] if gaps else nonzero).median())


def _without_mask(size: Tensor) -> Tensor:
    return size[size < mask_threshold(size)]


def _gaps(nonzero: Tensor) -> list[float]:
    """A magnitude within each run of empty octaves, lowest first."""
    exponents = torch.frexp(nonzero).exponent
    lowest = int(exponents.min()) if len(nonzero) else 0
    octaves = (torch.bincount(exponents - lowest).nonzero()[:, 0] + lowest).tolist()
    return [2.0**low for low, high in zip(octaves, octaves[1:], strict=False) if high - low > _GAP]  # noqa: RUF007


def _rms(size: Tensor) -> float:
    largest = float(size.max()) if len(size) else 0.0
    return largest * float((size / largest).square().mean().sqrt()) if largest else 0.0


def _tiniest(dtype: torch.dtype) -> float:
    """GPUs may flush subnormal float32 values to zero. float16 keeps them, so there it is one of its steps."""
    info = torch.finfo(dtype)
    return info.tiny * info.eps if dtype == torch.float16 else info.tiny


def _is_short(dtype: torch.dtype) -> bool:
    return torch.finfo(dtype).bits <= 16


def _is_truly_double(values: Tensor) -> bool:
    """A Python number, or a float32 result cast up, is float64 in name only."""
    if torch.finfo(values.dtype).bits < 64 or values.ndim == 0:
        return False
    real = torch.view_as_real(values) if values.is_complex() else values
    return bool(((real.float().double() != real) & ~real.isnan()).any())


def _rounded(value: float) -> float:
    """Up to three digits, so that the last bits of the noise do not change the stored bytes."""
    text = f"{value:.2e}"
    if not math.isfinite(value) or float(text) >= value:
        return float(text) if math.isfinite(float(text)) else value
    digits, exponent = text.split("e")
    return float(f"{float(digits) + 0.01:.2f}e{exponent}")
