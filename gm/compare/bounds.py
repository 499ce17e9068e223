"""From noise to a bound. docs/reference/tolerance.md explains the method; benchmarks/sweep measures it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gm.compare.magnitudes import OCTAVES, Magnitudes, mask_threshold, octave_floors, octaves_of
from gm.compare.slices import Line, packed, raise_maxima, sizes_below, slice_counts, slice_maxima
from gm.key import Precision
from gm.limits import COARSE, FINE, Rule
from gm.schema import Bound, Tolerance
from gm.tensors.blocks import Block, blocks, parts_of
from gm.tensors.kinds import underflow_of, unit_of, widened

_SIXTEEN_BIT_NOISE = 2**-15  # of the largest element: above any float32 noise, and below one 16-bit rounding
_AUTOCAST = {"fp16": torch.float16, "bf16": torch.bfloat16}

_SMALL_MARGIN = 2  # the line for small elements rests on fewer of them, so it gets more room
_SMALL_GAIN = 2.0  # octaves that this line must gain on average before it is used
_SMALL_MAX_RTOL = 0.5  # beyond this a relative limit no longer tells a value from zero

_SLICE_SAMPLES = 8  # of noise: one more draw exceeds 32 times the largest of so many once in 1e11
_FEW, _LUCK = 16, 4  # a slice of fewer elements may hang on one of them, and its limit be so many times too low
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
    values_in: Callable[[Block], Tensor]
    scale: float = 1.0  # multiplies what this probe needs of a limit

    def at(self, block: Block, finite: Tensor) -> Tensor:
        """0 where the error or the expected value is not finite."""
        return self.values_in(block).nan_to_num(0.0, 0.0).mul_(finite)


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
        sizes = Magnitudes(expected)
        if not self.measured:
            share = self.default_share(expected)
            rtol = max(share, torch.finfo(expected.dtype).eps)  # one step of float8 can be more than the share
            return Bound(rtol, _rounded(share * sizes.rms() + underflow_of(expected.dtype)))
        rtol = self.floor(expected.dtype)
        least = _LOCAL_FLOOR * sizes.rms() if self.local else rtol / 2 * sizes.small_scale()
        least = max(self.least, least + underflow_of(expected.dtype))
        need = _Need(expected, rtol, _slice_counts(expected, len(errors)) if self.local else None)
        need.cover([(error, error.scale * self._factor_of(error, expected, sizes)) for error in errors])
        atol = max(least, need.excess)
        small = _fit_small(need, Tolerance(rtol, atol), least) if fit_small else None
        lines = need.steady_lines() if need.has_values else ()
        slices = tuple(packed(np.maximum(line, least), _rounded(atol)) for line in lines)
        noise = {probe: _rounded(largest) for probe, largest in need.noise.items()}
        # Python 3.10 makes a new empty tuple, which the record would spell out, and then lose when it is read back.
        return Bound(_rounded(rtol), _rounded(atol), small, noise, slices or ())

    def rule(self, dtype: torch.dtype, coarse: bool, relative_noise: float) -> Rule:
        sixteen = _is_short(dtype) or (self.rounds_itself and relative_noise > _SIXTEEN_BIT_NOISE)
        return COARSE if coarse or sixteen else FINE

    def floor(self, dtype: torch.dtype) -> float:
        """The least relative limit of a dtype. Under autocast any output may come out in 16 bits."""
        kinds = [dtype, _AUTOCAST.get(self.precision, torch.float32 if self.singles else dtype)]
        return max((COARSE if _is_short(kind) else FINE).floor(unit_of(kind)) for kind in kinds)

    def default_share(self, expected: Tensor) -> float:
        share = DEFAULT_SHARE[self.precision]
        if _is_short(expected.dtype):
            return max(share, DEFAULT_SHARE["fp16" if expected.dtype == torch.float16 else "bf16"])
        is_double = self.precision == "fp32" and not self.python_floats and _is_truly_double(expected)
        return _DEFAULT_FLOAT64 if is_double else share

    def _factor_of(self, error: Error, expected: Tensor, sizes: Magnitudes) -> float:
        parts = blocks(expected.shape) if self.rounds_itself else ()  # only then does the size of the noise matter
        largest = max(
            (float(error.at(block, widened(expected[block]).isfinite()).max()) for block in parts), default=0.0
        )
        return self.rule(expected.dtype, error.coarse, largest and largest / (sizes.largest or 1)).margin


class _Need:
    """The largest limit that any probe calls for, by octave of the elements' sizes and by slice."""

    def __init__(self, expected: Tensor, rtol: float, slices: Sequence[int] | None) -> None:
        self._expected, self._rtol = expected, rtol
        self.has_values = False  # finite ones
        self.noise: dict[str, float] = {}  # by probe, its largest error
        self.excess = 0.0  # over `rtol` times the element's size
        self.by_slice: list[Line] = [np.zeros(count) for count in slices or ()]  # of that excess
        self.by_octave = np.full(OCTAVES, -1.0)  # -1 for one that has no element

    def cover(self, errors: Sequence[tuple[Error, float]]) -> None:
        """Each error comes with the factor that a limit must exceed it by."""
        for block in blocks(self._expected.shape):
            size = widened(self._expected[block]).abs()
            if not (finite := size.isfinite()).any():
                continue
            self.has_values, size, need = True, size.nan_to_num_(0.0, 0.0), torch.zeros_like(size)
            for error, factor in errors:
                values = error.at(block, finite)
                self.noise[error.probe] = max(self.noise.get(error.probe, 0.0), float(values.max()))
                torch.maximum(need, values.mul_(factor), out=need)
            np.maximum.at(self.by_octave, octaves_of(size), need.reshape(-1).numpy())
            excess = need.sub_(size.mul_(self._rtol))
            self.excess = max(self.excess, float(excess.max()))
            if self.by_slice:
                raise_maxima(self.by_slice, self._expected.shape, block, excess)

    def steady_lines(self) -> list[Line]:
        """`by_slice`, with each small slice raised toward what is typical for its size. It may be low by luck."""
        expected, counts, lines = self._expected, list(map(len, self.by_slice)), list(self.by_slice)
        if expected.numel() >= _FEW * max(counts, default=0):
            return lines
        ceiling = mask_threshold(expected)
        by_axis = slice_maxima(expected.shape, counts, lambda block: sizes_below(expected[block], ceiling))
        for axis, sizes in enumerate(by_axis):
            if expected.numel() < _FEW * counts[axis] and sizes.any():
                line = lines[axis]
                typical = sizes * np.median(line[sizes > 0] / sizes[sizes > 0])
                most = np.minimum(_LUCK * (line + self._rtol * sizes), self.excess)
                lines[axis] = np.maximum(line, np.minimum(typical, most))
        return lines


def _slice_counts(expected: Tensor, samples: int) -> list[int]:
    counts = slice_counts(expected.shape, math.ceil(_SLICE_SAMPLES / max(samples, 1))) if expected.numel() else []
    return [min(count, _MOST_SLICES) for count in counts]


def _fit_small(need: _Need, first: Tolerance, least: float) -> Tolerance | None:
    """A steeper line from a lower start that still covers every element's noise, if that is much tighter.

    Each octave of magnitudes has one vote, so a few small elements count as much as many large ones.
    """
    octaves = np.flatnonzero(need.by_octave[1:] >= 0) + 1
    if not len(octaves):
        return None
    edge, peak = torch.from_numpy(octave_floors(octaves)), _SMALL_MARGIN * torch.from_numpy(need.by_octave[octaves])
    at_zero = max(least, _SMALL_MARGIN * float(need.by_octave[0]))
    before = first.atol + first.rtol * edge
    best, most, rtol = None, _SMALL_GAIN, first.rtol
    while rtol <= _SMALL_MAX_RTOL:
        atol = max(at_zero, float((peak - rtol * edge).max()))
        gain = float(torch.log2(before / (atol + rtol * edge)).clamp(min=0).mean())
        if gain > most:
            best, most = Tolerance(_rounded(rtol), _rounded(atol)), gain
        rtol *= 2
    return best


def _is_short(dtype: torch.dtype) -> bool:
    return torch.finfo(dtype).bits <= 16


def _is_truly_double(values: Tensor) -> bool:
    """A Python number, or a float32 result cast up, is float64 in name only."""
    if torch.finfo(values.dtype).bits < 64 or values.ndim == 0:
        return False
    parts = parts_of(torch.view_as_real(values) if values.is_complex() else values)
    return any(bool(((real.float().double() != real) & ~real.isnan()).any()) for real in parts)


def _rounded(value: float) -> float:
    """Up to three digits, so that the last bits of the noise do not change the stored bytes."""
    text = f"{value:.2e}"
    if not math.isfinite(value) or float(text) >= value:
        return float(text) if math.isfinite(float(text)) else value
    digits, exponent = text.split("e")
    return float(f"{float(digits) + 0.01:.2f}e{exponent}")
