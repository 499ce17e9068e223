"""The second test: in their own dtypes, `actual` is about as near to the exact result as `expected` is."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from gm.compare.bounds import Calibration
from gm.compare.comparators.base import tensors_of
from gm.compare.differences import at_site
from gm.compare.kernel import clipped, find_worst
from gm.compare.outputs import Output, Outputs
from gm.judge.errors import FEW, error_of, fetched, is_judged, largest
from gm.judge.gain import gain_of
from gm.judge.steps import ZERO_GRADIENT
from gm.limits import FLOAT32_UNIT, HIDDEN_FLOAT32, MODULE, SIDE_FLOAT32, SIDE_GAIN, TensorRule
from gm.measure.trials import Trial, limit_from
from gm.result import UNBOUNDED, Difference
from gm.run.nudge import LAST_BIT
from gm.same.gaps import NO_ERROR, count_not_finite_alike, finite_in, is_identical, slice_norms, tensor_of
from gm.same.gradients import largest_gradient
from gm.same.pair import Pair
from gm.same.side import Side
from gm.schema import Limit, RelativeError
from gm.tensors.kinds import SIXTEEN_BITS, is_inexact

_ROUNDINGS = 2  # of each weight and input: they move a result about as far as rounding all that is computed of them
_SLICE_ROOM = 2  # the error of a few elements may by luck be half of what is usual
_ZERO_SLICE = 1e-9  # of the largest: such a slice is zero but for float64's rounding
_MANY = 4 * FEW  # elements: one sample of the error of fewer can be far too small


class _Excess(NamedTuple):
    error: float
    limit: float
    detail: str


@dataclass
class Rounding:
    """One side's real result, held to an exact one. All results are laid out by the pair."""

    pair: Pair
    side: Side
    real: Outputs
    exact: Outputs
    trusted: tuple[Outputs, Outputs] | None  # the other side's real result and its exact one, if that sets the limit
    sees: float = field(default=0.0, init=False)

    def differences(self) -> list[Difference]:
        found = []
        for output in self.real:
            if not output.tolerance and (exact := self.exact.by_path.get(output.path)):
                found += at_site(output.site, (each for each in self._of(output, exact) if each.failed))
        return sorted(found, key=lambda each: (each.site.order, -each.ratio))

    def _of(self, output: Output, exact: Output) -> Iterator[Difference]:
        own, wide = tensor_of(output, exact), tensors_of(exact.fields).get("")
        if own is None or wide is None or not is_inexact(wide):
            yield from self._by_comparator(output, exact)
            return
        theirs = self._tensors_at(output.path, self.trusted)
        if theirs and theirs[0].shape == own.shape and not bool(theirs[0].sum().isfinite()):
            own = torch.where(_overflow_alike(own, *theirs), wide.to(own.dtype), own)
        error, trusted = self._error(output, exact), self._error_at(output.path, self.trusted)
        excess = self._beyond(own, wide, error, trusted)
        if excess and self._needs_noise(wide):
            trusted = largest([trusted, self._noise(output.path)])
            excess = self._beyond(own, wide, error, trusted)
        if not excess and (self.side.sight != "whole" or self.side.runner.reach.is_compiled):
            excess = self._in_a_slice(output.path, own, wide)
        if not self._is_zero(exact):
            self.sees = max(self.sees, min(self._most_gain(trusted), self._rule.limit(trusted, self.unit).rms))
        if excess:
            size, limit, detail = excess
            yield Difference(
                path=output.path, kind="distance", ratio=clipped(size / limit), detail=detail, error=size, limit=limit
            )

    def _beyond(self, own: Tensor, wide: Tensor, error: RelativeError, trusted: RelativeError) -> _Excess | None:
        limit, most_gain = self._rule.limit(trusted, self.unit), self._most_gain(trusted)
        if count := count_not_finite_alike(own, wide):
            return _Excess(
                UNBOUNDED, 1.0, f"{count:,} of {own.numel():,} are NaN, infinite or masked on one side alone"
            )
        if error.rms > limit.rms:
            beside = f", where {_percent(trusted.rms)} is to be expected" * bool(trusted.rms)
            return _Excess(error.rms, limit.rms, f"is off by {_percent(error.rms)} of its size{beside}")
        if error.worst > limit.worst:
            at = list(find_worst(own, wide, None).index)
            return _Excess(error.worst, limit.worst, f"the element at {at} is off by {_percent(error.worst)}")
        if (
            error.rms > most_gain
            and wide.numel() >= _MANY
            and most_gain < abs(gain := gain_of(own, wide)) <= 2 * error.rms
        ):
            way = "larger" if (gain > 0) == (self.side is self.pair.actual) else "smaller"
            return _Excess(abs(gain), most_gain, f"is {_percent(abs(gain))} {way} overall")
        return None

    def _in_a_slice(self, path: str, own: Tensor, wide: Tensor) -> _Excess | None:
        """A row, column or channel may be far smaller than the others, which then hide its error."""
        rule, sizes = self._rule.worst, slice_norms(wide, torch.zeros_like(wide))
        limits, errors = sizes * rule.floor(self.unit), slice_norms(own, wide)
        counts = sizes > _ZERO_SLICE * sizes.max() if len(sizes) else sizes.bool()
        if (theirs := self._tensors_at(path, self.trusted)) and theirs[0].shape == own.shape:
            limits = torch.maximum(limits, _SLICE_ROOM * rule.margin * slice_norms(*theirs))
        if not (counts & (errors > limits)).any():
            return None
        if (side := self.pair.probed) is not None:
            exact, factor = self.pair.laid_out(side, side.exact), rule.margin * _ROUNDINGS * self.unit / LAST_BIT
            for moved in filter(None, (self._tensors_at(path, (trial.outputs, exact)) for trial in self.pair.nudges)):
                limits = torch.maximum(limits, factor * slice_norms(*moved))
        at = int((errors / limits).nan_to_num(0).mul(counts).argmax())
        error, limit = float(errors[at] / sizes[at]), float(limits[at] / sizes[at])
        return _Excess(error, limit, f"a row, column or channel is off by {_percent(error)} of its size")

    def _tensors_at(self, path: str, results: tuple[Outputs, Outputs] | None) -> tuple[Tensor, Tensor] | None:
        real, exact = (each.by_path.get(path) for each in results) if results else (None, None)
        own = tensor_of(real, exact) if real and exact else None
        return None if own is None or exact is None else (own, tensors_of(exact.fields)[""])

    def _most_gain(self, trusted: RelativeError) -> float:
        return SIDE_GAIN.limit(trusted.rms, self.unit) if self.unit > FLOAT32_UNIT else UNBOUNDED

    @functools.cached_property
    def unit(self) -> float:
        """A side that gm cannot see into may have cast a result of 16 bits to float32, as it must for NumPy."""
        actual, expected = self.pair.actual, self.pair.expected
        if self.side is actual:
            return max(actual.unit, expected.unit)
        tensors = [each for output in self.real for each in tensors_of(output.fields).values() if is_judged(each)]
        is_short = any(
            all(torch.equal(each.to(short).to(each.dtype), each) for each in tensors) for short in SIXTEEN_BITS
        )
        return max(actual.unit, expected.unit) if is_short else expected.unit

    @property
    def _rule(self) -> TensorRule:
        if self.unit > FLOAT32_UNIT:
            return MODULE
        return SIDE_FLOAT32 if self.pair.actual.sight == self.pair.expected.sight == "whole" else HIDDEN_FLOAT32

    def _needs_noise(self, wide: Tensor) -> bool:
        """Whether the other side's own error says too little."""
        is_finer = self.pair.expected.unit < self.unit or self.unit == FLOAT32_UNIT
        return self.trusted is None or wide.numel() < _MANY or is_finer

    def _noise(self, path: str) -> RelativeError:
        side = self.pair.probed
        if side is None:
            return NO_ERROR
        exact = self.pair.laid_out(side, side.exact)
        found = (self._error_at(path, (trial.outputs, exact)) for trial in self.pair.nudges)
        return largest(found).times(_ROUNDINGS * self.unit / LAST_BIT)

    def _error_at(self, path: str, results: tuple[Outputs, Outputs] | None) -> RelativeError:
        real, exact = (each.by_path.get(path) for each in results) if results else (None, None)
        return self._error(real, exact) if real and exact else NO_ERROR

    def _error(self, real: Output, exact: Output) -> RelativeError:
        """A gradient that is zero but for rounding is measured against the largest one."""
        own, wide = tensor_of(real, exact), tensors_of(exact.fields).get("")
        if own is None or wide is None:
            return NO_ERROR
        terms = wide.new_full((), self._largest) if self._is_zero(exact) else None
        return fetched([error_of(own, wide, terms=terms, counted=finite_in(own))])[0]

    def _is_zero(self, exact: Output) -> bool:
        is_gradient = exact.site.role == "gradient"
        return (
            is_gradient and largest_gradient(Outputs(self.exact.layout, {"": exact})) <= ZERO_GRADIENT * self._largest
        )

    @functools.cached_property
    def _largest(self) -> float:
        return largest_gradient(self.exact)

    def _by_comparator(self, output: Output, exact: Output) -> list[Difference]:
        """Integers, text, float8 and whatever is not compared by position."""
        trusted = self.trusted[0].by_path.get(output.path) if self.trusted else None
        if any(is_identical(output, each) for each in (exact, trusted) if each):
            return []
        precision = "fp32" if self.unit == FLOAT32_UNIT else "fp16" if self.unit < 2**-10 else "bf16"
        is_measured = self.trusted is not None and self.unit <= self.pair.expected.unit
        trials = [Trial("expected", precision != "fp32", self.trusted[0]), *self.pair.nudges] if self.trusted else []
        limit = limit_from(exact, trials, Calibration(precision, is_measured))  # type: ignore[arg-type]
        return exact.comparator.differences(output.path, output.fields, exact.fields, limit)


def _overflow_alike(own: Tensor, theirs: Tensor, their_exact: Tensor) -> Tensor:
    """Where both sides overflow. An infinity that the exact result has too, as in a mask, is no overflow."""
    return ~own.isfinite() & ~theirs.isfinite() & (theirs != their_exact) & (own != -theirs)


def over_tolerance(actual: Outputs, expected: Outputs) -> list[Difference]:
    """The outputs for which the user has set a limit, as the two sides really give them."""
    found = []
    for output in actual:
        if output.tolerance and (other := expected.by_path.get(output.path)):
            default = limit_from(other, [], Calibration("fp32", measured=False))
            limit: Limit = other.comparator.own_limit(other.fields, default, output.tolerance)
            own = other.comparator.differences(output.path, output.fields, other.fields, limit)
            found += at_site(output.site, (each for each in own if each.failed))
    return found


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):,g}%" if 1e-4 <= share < 1e3 else f"{share:.2g}"
