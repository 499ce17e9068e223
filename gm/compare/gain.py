"""The gain and the RMS error of a whole tensor, where the limit of each element is as wide as a fault.

Rounding moves elements up as often as down, and few of them by much. A wrong scale moves them all the same way.
The limits follow from the expected tensor and its bound, so a golden stores nothing for them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gm.compare.bounds import DEFAULT_SHARE
from gm.compare.kernel import clipped
from gm.compare.magnitudes import mask_threshold
from gm.compare.slices import Line, largest_below
from gm.result import Difference
from gm.schema import Bound
from gm.tensors.blocks import Block, blocks
from gm.tensors.kinds import is_float8, is_inexact, underflow_of, widened


@dataclass(frozen=True)
class _Drift:
    """What rounding explains, as shares of a tensor's size."""

    gain: float  # however many elements there are
    rms: float
    gain_of_one: float  # what chance adds, over the root of the number of elements
    rms_of_one: float
    mean: float  # of the mean, which is one number however many elements share it; and so of a scalar


# Set on the sweep's `develop` half, among AVX-512 and SSE kernels, autocast, 16-bit weights and the rounding probes,
# for results whose elements pass. Its tensors of 2 elements or more use at most 87% of a limit.
_TEN_BITS = _Drift(
    gain=0.005,  # 0.06% was seen on 1,000 elements
    rms=0.015,  # 1.1%
    gain_of_one=0.03,  # 1.1% on 16 elements
    rms_of_one=0.08,  # 2.7%
    mean=0.06,  # 5.7% in a mean: no tighter for a scalar than its element's limit
)
_SEVEN_BITS = _Drift(
    gain=0.015,  # 0.6% was seen on 1,000 elements, and 1.8% in a trained language model's logits
    rms=0.1,  # 8.1%
    gain_of_one=0.17,  # 8% on 16 elements
    rms_of_one=0.5,  # 18%
    mean=0.093,  # 9.3% in a loss, and 5.6% in a norm
)
_DRIFTS = {DEFAULT_SHARE["tf32"]: _TEN_BITS, DEFAULT_SHARE["fp16"]: _TEN_BITS, DEFAULT_SHARE["bf16"]: _SEVEN_BITS}
_FEW = 8  # elements: below so many, chance grows faster than the root says. 4 elements reached a gain of 27% at bf16
# The mean's part in a tensor's size. A row of SmolLM2's logits moves as one at bf16, by up to 8.4%, which is 1.8% of
# its spread alone. Some weight has to remain, for tensors that have no spread.
_MEAN_WEIGHT = 1 / 64
# A few small values may be what is left of terms of this size, and then have their error. At bf16 that spares 276 of
# 280 false alarms on the sweep's means.
_TERM = 1.0
_CANCELS = 1e-4  # the smallest such remainder of one value. That of several nears 1 quickly: they seldom all cancel
_WIDEST_GAIN = 0.5  # a wider limit says nothing: rounding doubled the spread of two values that were nearly equal
_FLOAT8_GAIN = 0.03  # as by a scale computed in bf16: four of its steps
_FLOAT8_DEVIATIONS = 4  # chance goes beyond them once in 16,000 comparisons
_FLOAT8_SMALL = 0.5  # of the mean size: with 1, a gain of 10% passed in 32 elements of e5m2 one time in five
_FLOAT8_FLIPS = 3  # elements that may round the same way in a tensor too small for a deviation to mean much


def has_overall_limit(expected: Tensor, bound: Bound, source: str) -> bool:
    """A default `rtol` tells the coarser of the precision and the dtype, in a golden of any format."""
    return source != "user" and (is_float8(expected) or (source == "default" and bound.rtol in _DRIFTS))


def overall_limit(expected: object, bound: Bound | None, source: str) -> OverallLimit | None:
    if bound is None or not isinstance(expected, Tensor) or not is_inexact(expected):
        return None
    return OverallLimit(expected, bound, source) if has_overall_limit(expected, bound, source) else None


class OverallLimit:
    """How far the size of a tensor may change, and the RMS of its error, both as shares of the expected size.

    Masks, saturated values, zeros and values that are not finite cannot show a gain, and are left out of it.
    """

    def __init__(self, expected: Tensor, bound: Bound, source: str) -> None:
        self._expected, self._source = torch.atleast_1d(expected), source
        self._ceiling = min(mask_threshold(self._expected), torch.finfo(expected.dtype).max)
        self._unit = largest_below(self._expected, self._ceiling)
        self.gain = self.rms = math.inf
        if not self._unit:
            return
        self._sums = _Sums.of(values for _, values in self._values())
        if is_float8(expected):
            # Its error is a share of each element, so all but the small ones tell as much, and count the same.
            sizes = sum(float(values.abs().sum()) for _, values in self._values())
            self._unit *= _FLOAT8_SMALL * sizes / self._sums.count
            self._sums = _Sums.of(values for _, values in self._values())
        self._mean_weight = 1.0 if is_float8(expected) else _MEAN_WEIGHT
        self._elements = self._sums.squares**2 / self._sums.fourths  # the number of equal ones that would tell as much
        self._typical = self._unit * math.sqrt(self._sums.squares / self._elements)
        if is_float8(expected):
            self.gain = self._float8_limit(self._step / 2)  # the most that the last rounding gives a scaled tensor
        else:
            self.gain, self.rms = self._default_limits(_DRIFTS[bound.rtol])

    def difference(self, path: str, actual: Tensor) -> Difference | None:
        """The gain if that is over its limit, or else the RMS error if that is. The elements must have passed."""
        if not self._unit:
            return None
        gain, rms = self._drift_of(torch.atleast_1d(actual))
        limit = self.gain
        if is_float8(self._expected):  # no RMS limit bounds its noise, so the error itself has to tell that
            limit = self._float8_limit(math.sqrt(max(0.0, rms**2 - gain**2)))
        if abs(gain) > limit:
            error, words = abs(gain), f"is {{}} {'larger' if gain > 0 else 'smaller'} overall"
        elif rms > self.rms:
            error, limit, words = rms, self.rms, "has an RMS error of {} of its size"
        else:
            return None
        hint = ", unless this is a sum whose terms cancel" * (self._source == "default" and actual.numel() == 1)
        return Difference(
            path=path,
            kind="distance",
            ratio=clipped(error / limit),
            detail=f"{words.format(_percent(error))}, and rounding explains {_percent(limit)}{hint}",
            error=clipped(error),
            limit=limit,
            source=self._source,
        )

    def least_changes(self, counts: Sequence[int]) -> list[Line]:
        """By axis and slice, the smallest relative change of that slice alone that fails, both up and down."""
        if not self._unit:
            return [np.full(count, math.inf) for count in counts]
        sums = [np.zeros((count, 2)) for count in counts]
        for block, values in self._values():
            for axis, (part, extent, line) in enumerate(zip(block, self._expected.shape, sums, strict=True)):
                rows = values.movedim(axis, 0).reshape(part.stop - part.start, -1)
                own = torch.stack([rows.sum(1), rows.square().sum(1)], 1).numpy()
                np.add.at(line, np.arange(part.start, part.stop) * len(line) // extent, own)
        with np.errstate(divide="ignore", invalid="ignore"):
            return [self._least_change(*line.T) for line in sums]

    def _least_change(self, total: Line, squares: Line) -> Line:
        """Scaling a slice by `1 + g` adds `a * g**2 + 2 * b * g` to the energy."""
        centring, energy = (1 - self._mean_weight) / self._sums.count, self._sums.energy(self._mean_weight)
        a, b = squares - centring * total**2, squares - centring * total * self._sums.total
        ends = [energy * (size**2 - 1) for size in (1 + self.gain, 1 - self.gain) if size > 0]
        roots = np.array([[end / (s + np.sign(end) * np.sqrt(s**2 + a * end)) for end in ends] for s in (b, -b)])
        by_gain, parts = np.where(roots > 0, roots, math.inf).min(1).max(0), self._sums.squares / squares
        if is_float8(self._expected):  # a change of one slice also passes for noise, which widens the limit
            by_gain /= np.sqrt(np.maximum(0, 1 - _FLOAT8_DEVIATIONS**2 * (parts - 1) / self._elements))
        return np.minimum(by_gain, self.rms * np.sqrt(parts))

    @property
    def _step(self) -> float:
        """Between neighbouring values, as a share of a typical one."""
        info = torch.finfo(self._expected.dtype)
        return info.eps * max(1, info.tiny / self._typical)

    def _float8_limit(self, deviation: float) -> float:
        chance = _FLOAT8_DEVIATIONS * deviation / math.sqrt(self._elements)
        return math.hypot(_FLOAT8_GAIN, max(chance, _FLOAT8_FLIPS * self._step / self._elements))

    def _default_limits(self, drift: _Drift) -> tuple[float, float]:
        sums, weight, elements, typical = self._sums, self._mean_weight, self._elements, self._typical
        energy, of_mean = sums.energy(weight), sums.squares - sums.energy(0.0)
        cancelled = min(max(_TERM / typical, 1), _CANCELS ** (-1 / elements**2))
        mean = drift.mean * cancelled
        # A scalar is as a rule a sum, in which chance has averaged out already.
        chance = cancelled * (1 + _FEW / elements) / math.sqrt(elements) if sums.count > 1 else 0.0
        by_chance = drift.gain_of_one * chance * math.sqrt(sums.squares * sums.energy(weight**2)) / energy
        gain = math.hypot(drift.gain, mean * weight * of_mean / energy, by_chance)
        rms = math.hypot(drift.rms, mean * math.sqrt(of_mean / sums.squares), drift.rms_of_one * chance)
        underflow = underflow_of(self._expected.dtype) / typical
        return gain + underflow if gain < _WIDEST_GAIN else math.inf, rms + underflow

    def _drift_of(self, actual: Tensor) -> tuple[float, float]:
        """The gain and the RMS error. Both sides set a float8 element's weight, since one alone would bias the gain."""
        ours, theirs, error = _Sums(), _Sums(), 0.0
        for block in blocks(actual.shape):
            own = actual[block].to(self._expected.dtype) if is_float8(self._expected) else actual[block]
            now, before = widened(own), widened(self._expected[block])
            left_out = ~((before.abs() < self._ceiling) & now.isfinite())
            unit = (now + before).abs_().div_(2).clamp_(min=self._unit) if is_float8(self._expected) else self._unit
            now, before = ((side / unit).masked_fill_(left_out, 0) for side in (now, before))
            error += float(_real(now - before).square_().sum())
            ours, theirs = ours.plus(_real(now).masked_fill_(before == 0, 0)), theirs.plus(_real(before))
        if not theirs.squares:
            return 0.0, 0.0
        size, whole = (side.energy(self._mean_weight) for side in (replace(ours, count=theirs.count), theirs))
        return math.sqrt(size / whole) - 1, math.sqrt(error / theirs.squares)

    def _values(self) -> Iterator[tuple[Block, Tensor]]:
        """The expected values in units, and at most one. Those that are left out are 0."""
        for block in blocks(self._expected.shape):
            values = _real(widened(self._expected[block]))
            yield block, (values / self._unit).masked_fill_(~(values.abs() < self._ceiling), 0).clamp_(-1, 1)


@dataclass(frozen=True)
class _Sums:
    count: int = 0  # of the values that are not zero
    total: float = 0.0
    squares: float = 0.0
    fourths: float = 0.0

    @classmethod
    def of(cls, parts: Iterable[Tensor]) -> _Sums:
        return functools.reduce(cls.plus, parts, cls())

    def plus(self, values: Tensor) -> _Sums:
        squares = values.square()
        return _Sums(
            self.count + int(values.count_nonzero()),
            self.total + float(values.sum()),
            self.squares + float(squares.sum()),
            self.fourths + float(squares.square_().sum()),
        )

    def energy(self, mean_weight: float) -> float:
        """The sum of the squares, of which the mean's part has this weight."""
        return max(0.0, self.squares - (1 - mean_weight) * self.total * self.total / self.count)


def _real(values: Tensor) -> Tensor:
    return values.abs() if values.is_complex() else values


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
