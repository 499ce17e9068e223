"""How far each tensor of a kernel's call is from the formula in float64, and how far rounding may take it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gm.environment.detect import CPU
from gm.judge.errors import error_of, fetched, largest
from gm.judge.gain import Gain, Line, gain_in, worst_line
from gm.judge.kernels.coarse import AsOnTensorCores
from gm.judge.kernels.formula import Evaluation, Formula
from gm.judge.operators import TERM_SAMPLES, TERM_STEP
from gm.limits import EQUAL, FLOAT32_UNIT, KERNEL, KNOWN_GAIN, SIDE_FLOAT32, SIDE_GAIN, SLICE_GAIN
from gm.result import UNBOUNDED
from gm.run.kernels.arguments import Part
from gm.run.nudge import Nudge
from gm.schema import RelativeError
from gm.tensors.kinds import comparable, is_float8, is_inexact, widened
from gm.tensors.masks import MASK

_OF_TERMS = 0.5  # so that a sum may be off by one rounding of its terms. One that is kept in 16 bits is further off
_TIPPING = 4  # roundings, and at least 64 of float32: more than a kernel's own sums move what it decides by
_OVERFLOWN = 1e100  # an error of this size is an infinity's
_SLIGHT = 0.1  # of a tensor's size: a smaller change of it, such as an optimizer's, is judged by its own gain
_WITH_NOISE = 0.25  # of the error beside a gain: layer upon layer, errors come to share a direction


@dataclass(frozen=True)
class Reading:
    part: Part
    error: RelativeError
    limit: RelativeError
    gain: Gain
    most_gain: float  # for a kernel that has not been measured
    line: tuple[Line, float, float] | None = None  # one whose own gain is too large, with that and its limit

    @property
    def bias(self) -> float:
        """The gain that chance would hardly give, which a golden keeps."""
        return max(0.0, self.gain.size - self.gain.chance / 2)

    def gain_limit(self, recorded: float | None) -> float:
        if recorded is None:
            return self.most_gain
        noise = max(self.gain.chance, _WITH_NOISE * self.gain.rest)
        return min(self.most_gain, max(KNOWN_GAIN.floor(), KNOWN_GAIN.margin * recorded + noise))

    def sees(self, recorded: float | None) -> float:
        return min(self.limit.rms, self.gain_limit(recorded) + self.gain.size)


class Readings:
    """Of one call. `unit` is that of its coarsest rounding."""

    def __init__(self, formula: Formula, unit: float) -> None:
        self._formula, self._unit = formula, unit

    def of(self, real: Mapping[Part, Tensor]) -> Iterator[Reading]:
        """What the formula itself cannot compute in these dtypes, as after an overflow, is left out."""
        for part, tensor in real.items():
            if tensor.numel() and (reading := self._read(part, tensor)).limit.rms < _OVERFLOWN:
                yield reading

    def expected(self, part: Part, like: Tensor) -> Tensor:
        return self._value(self._formula.exact, part, like)

    def _read(self, part: Part, tensor: Tensor) -> Reading:
        exact, plain = (self._value(each, part, tensor) for each in (self._formula.exact, self._formula.plain))
        real, is_whole = _as_numbers(tensor.detach().to(exact.device)), not is_inexact(tensor)
        start = self._start(part, exact)
        if not is_whole and (is_unset := plain.isnan().to(exact.device) & (exact == 0)).any():  # by the formula too
            real, plain = (each.to(exact.device).masked_fill(is_unset, 0) for each in (real, plain))
        counted = None if start is None else (real != start) | (exact != start)
        measure = functools.partial(_errors, exact=exact, counted=counted)
        error, trusted = measure(real, plain)
        reading = Reading(part, error, self._limit(trusted, is_whole), *self._gains(real, plain, exact, start, trusted))
        if not is_whole and not exact.is_complex() and _loses_a_mask(real, plain, exact):
            return replace(reading, error=RelativeError(UNBOUNDED, UNBOUNDED))
        if not is_whole and self._unit > FLOAT32_UNIT:
            reading = replace(reading, line=self._line(part, real, plain, exact))
        if error.over(reading.limit) <= 1:
            return reading
        measure = functools.partial(measure, terms=None if is_whole else self._terms(part, exact))
        error, trusted = measure(real, plain)
        if error.over(self._limit(trusted, is_whole)) > 1 and self._unit > FLOAT32_UNIT:
            trusted = largest([trusted, *measure(self._value(self._coarse, part, exact))])
        if error.over(self._limit(trusted, is_whole)) > 1 and self._formula.takes_decisions:
            tipped = (
                exact + self._value(free, part, exact) - self._value(held, part, exact) for free, held in self._tips
            )
            trusted = largest([trusted, *measure(*tipped)])
        ratio = error.over(self._limit(trusted, is_whole))
        if ratio <= 1:
            return replace(reading, limit=largest([reading.limit, reading.error.times(1 / max(ratio, 1e-9))]))
        return replace(reading, limit=reading.error.times(1 / ratio)) if reading.error.rms < _OVERFLOWN else reading

    def _line(self, part: Part, real: Tensor, plain: Tensor, exact: Tensor) -> tuple[Line, float, float] | None:
        """A decision that tips may scale a row. So may a sum that cancels, if all its terms point the same way."""
        gain, line = worst_line(real, exact)
        if line is None or gain <= SLICE_GAIN.floor(self._unit) or self._formula.may_tip:
            return None
        size, rough = line.of(exact).norm(), line.norms_in(self._value(self._coarse, part, exact) - exact).max()
        trusted = max(worst_line(plain.to(exact.device), exact)[0], float(rough / size))
        limit = SLICE_GAIN.limit(trusted, self._unit * max(1, float(line.of(self._terms(part, exact)).norm() / size)))
        return (line, gain, limit) if gain > limit else None

    def _limit(self, trusted: RelativeError, is_whole: bool) -> RelativeError:
        if is_whole:
            return largest([EQUAL, trusted.times(KERNEL.rms.margin)])
        fine = SIDE_FLOAT32.floor()
        capped = RelativeError(min(trusted.rms, fine.rms), min(trusted.worst, fine.worst))
        return largest([KERNEL.limit(trusted, self._unit), SIDE_FLOAT32.limit(capped)])

    def _gains(
        self, real: Tensor, plain: Tensor, exact: Tensor, start: Tensor | None, trusted: RelativeError
    ) -> tuple[Gain, float]:
        """The kernel's gain, and its limit."""
        if start is not None and (exact - start).norm() < _SLIGHT * start.norm():
            real, plain, exact = (widened(each) - start for each in (real, plain, exact))
            (trusted,) = _errors(plain, exact=exact)
        gain = gain_in(real, exact, self._unit)
        own = gain_in(plain, exact, self._unit).size if trusted.rms > SIDE_GAIN.floor(self._unit) / 2 else 0.0
        return gain, max(
            SIDE_GAIN.limit(2 * own, self._unit), gain.chance, _WITH_NOISE * trusted.rms, KNOWN_GAIN.floor()
        )

    def _start(self, part: Part, like: Tensor) -> Tensor | None:
        """What an argument held before the call."""
        start = self._formula.snapshot.tensors[part.name] if part.role == "argument" else None
        return None if start is None or start.shape != like.shape else widened(_as_numbers(start)).to(like.device)

    def _value(self, evaluation: Evaluation, part: Part, like: Tensor) -> Tensor:
        """A gradient that is not there is zero."""
        value = evaluation.values.get(part)
        if value is None:
            value = self._formula.snapshot.tensors[part.name] if part.role == "argument" else torch.zeros_like(like)
        value = _as_numbers(
            value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64, device=CPU)
        )
        return value if evaluation is self._formula.plain else widened(value)

    def _terms(self, part: Part, exact: Tensor) -> Tensor:
        """The size that each element would have had nothing cancelled. Three samples of a few may be small by luck."""
        squares = sum((self._value(each, part, exact) - exact).abs().square() for each in self._moved)
        return (squares * 1.5 / TERM_SAMPLES) ** 0.5 / TERM_STEP * (_OF_TERMS + 4 / exact.numel())

    @functools.cached_property
    def _moved(self) -> list[Evaluation]:
        return [self._formula.nudged(Nudge(sample, TERM_STEP, spares_round=False)) for sample in range(TERM_SAMPLES)]

    @functools.cached_property
    def _coarse(self) -> Evaluation:
        return self._formula.nudged(None, AsOnTensorCores(self._unit))

    @functools.cached_property
    def _tips(self) -> list[tuple[Evaluation, Evaluation]]:
        """From other last bits: with the decisions that follow from those, and with the ones that were taken."""
        size = _TIPPING * max(self._unit, 16 * FLOAT32_UNIT)
        nudges = [functools.partial(Nudge, n // 2, (-1) ** n * size, spares_round=False) for n in range(4)]
        return [(self._formula.nudged(nudge(), replays=False), self._formula.nudged(nudge())) for nudge in nudges]


def _as_numbers(tensor: Tensor) -> Tensor:
    is_coded = not is_inexact(tensor) or is_float8(tensor)
    return widened(comparable(tensor)) if is_coded else comparable(tensor)


def _errors(
    *tensors: Tensor, exact: Tensor, counted: Tensor | None = None, terms: Tensor | None = None
) -> list[RelativeError]:
    counted = None if exact.is_complex() else counted
    terms = terms.to(exact.dtype) if terms is not None else None
    return fetched([error_of(each.to(exact.device), exact, terms=terms, counted=counted) for each in tensors])


def _loses_a_mask(real: Tensor, plain: Tensor, exact: Tensor) -> bool:
    """Errors leave out masks and infinities."""
    is_huge = ((exact <= MASK) | exact.isinf()) & ((plain.to(exact.device) / exact > 0.5) | exact.isinf())
    return bool((is_huge & ~(real * exact.sign() > -MASK / 2)).any())
