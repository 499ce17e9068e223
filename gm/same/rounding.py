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
from gm.judge.errors import FEW, error_at_most, error_of, fetched, is_judged, largest
from gm.judge.steps import ZERO_GRADIENT
from gm.limits import FLOAT32_UNIT, HIDDEN_FLOAT32, MODULE, SIDE_FLOAT32, SIDE_GAIN, TensorRule
from gm.measure.trials import Trial, limit_from
from gm.result import UNBOUNDED, Difference
from gm.run.nudge import LAST_BIT
from gm.same.gradients import largest_gradient
from gm.same.pair import Pair
from gm.same.side import Side
from gm.schema import Limit, RelativeError
from gm.tensors.kinds import SIXTEEN_BITS, comparable, is_inexact, widened
from gm.tensors.moments import MASK

_NONE = RelativeError(0.0, 0.0)
_BY_POSITION = ("elementwise", "masked")
_ROUNDINGS = 2  # of each weight and input: they move a result about as far as rounding all that is computed of them
_IN_A_SLICE, _SLICE_ROOM = 4, 2  # elements at least, whose error may by luck be half of what is usual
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
        if theirs and theirs[0].shape == own.shape and not bool(theirs[0].sum().isfinite()):  # both may overflow
            own = torch.where(own.isfinite() | theirs[0].isfinite(), own, wide.to(own.dtype))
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
        if count := _not_finite_alike(own, wide):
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
            and most_gain < abs(gain := _gain(own, wide)) <= 2 * error.rms
        ):
            way = "larger" if (gain > 0) == (self.side is self.pair.actual) else "smaller"
            return _Excess(abs(gain), most_gain, f"is {_percent(abs(gain))} {way} overall")
        return None

    def _in_a_slice(self, path: str, own: Tensor, wide: Tensor) -> _Excess | None:
        """A row, column or channel may be far smaller than the others, which then hide its error."""
        rule, sizes = self._rule.worst, _slice_norms(wide, torch.zeros_like(wide))
        limits, errors = sizes * rule.floor(self.unit), _slice_norms(own, wide)
        counts = sizes > _ZERO_SLICE * sizes.max() if len(sizes) else sizes.bool()
        if (theirs := self._tensors_at(path, self.trusted)) and theirs[0].shape == own.shape:
            limits = torch.maximum(limits, _SLICE_ROOM * rule.margin * _slice_norms(*theirs))
        if not (counts & (errors > limits)).any():
            return None
        if (side := self.pair.probed) is not None:
            exact, factor = self.pair.laid_out(side, side.exact), rule.margin * _ROUNDINGS * self.unit / LAST_BIT
            for moved in filter(None, (self._tensors_at(path, (trial.outputs, exact)) for trial in self.pair.nudges)):
                limits = torch.maximum(limits, factor * _slice_norms(*moved))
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
            return _NONE
        exact = self.pair.laid_out(side, side.exact)
        found = (self._error_at(path, (trial.outputs, exact)) for trial in self.pair.nudges)
        return largest(found).times(_ROUNDINGS * self.unit / LAST_BIT)

    def _error_at(self, path: str, results: tuple[Outputs, Outputs] | None) -> RelativeError:
        real, exact = (each.by_path.get(path) for each in results) if results else (None, None)
        return self._error(real, exact) if real and exact else _NONE

    def _error(self, real: Output, exact: Output) -> RelativeError:
        """A gradient that is zero but for rounding is measured against the largest one."""
        own, wide = tensor_of(real, exact), tensors_of(exact.fields).get("")
        if own is None or wide is None:
            return _NONE
        terms = wide.new_full((), self._largest) if self._is_zero(exact) else None
        return fetched([error_of(own, wide, terms=terms, counted=_finite_in(own))])[0]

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


def gap_between(actual: Output, expected: Output) -> RelativeError | None:
    """None if that is no number, as for other integers or a new NaN."""
    if is_identical(actual, expected):
        return _NONE
    own, other = tensor_of(actual, expected), tensors_of(expected.fields).get("")
    if own is None or other is None or not is_inexact(other) or _not_finite_alike(own, other):
        return None
    if other.is_complex() or bool(other.isfinite().all() & (other.min() > MASK)):
        return fetched([error_at_most(own, other)])[0]
    return fetched([error_of(own, other, counted=_finite_in(own))])[0]


def tensor_of(output: Output, like: Output) -> Tensor | None:
    """Its one floating-point tensor, if that can be set against the other's element by element."""
    if output.comparator.kind not in _BY_POSITION:
        return None
    own, other = (each.get("") for each in (output.comparator.lined_up(output.fields, like.fields), like.fields))
    if not isinstance(own, Tensor) or not isinstance(other, Tensor) or not is_judged(own):
        return None
    return own if (own.shape, own.is_complex()) == (other.shape, other.is_complex()) else None


def is_identical(first: Output, second: Output) -> bool:
    def is_same(own: object, other: object) -> bool:
        if not isinstance(own, Tensor) or not isinstance(other, Tensor):
            return isinstance(own, str) and isinstance(other, str) and own == other
        return own.dtype == other.dtype and torch.equal(comparable(own), comparable(other))

    return first.fields.keys() == second.fields.keys() and all(
        is_same(leaf, second.fields[name]) for name, leaf in first.fields.items()
    )


def _slice_norms(own: Tensor, wide: Tensor) -> Tensor:
    """Of their difference in each slice of each axis that has enough elements, without masks and underflow."""
    info, wide = torch.finfo(own.dtype), widened(wide)
    underflow = info.tiny * (info.eps if own.dtype == torch.float16 else 1)
    error = ((widened(own) - wide).abs() - underflow).clamp_(min=0).nan_to_num_(0, 0)
    squares = error.masked_fill_((wide.real < MASK) | (own.real < MASK), 0).square_()
    axes = (axis for axis, extent in enumerate(own.shape) if own.numel() >= _IN_A_SLICE * extent)
    return torch.cat(
        [squares.new_zeros(0), *(squares.movedim(axis, 0).reshape(own.shape[axis], -1).sum(1) for axis in axes)]
    ).sqrt()


def _finite_in(tensor: Tensor) -> Tensor | None:
    return None if tensor.is_complex() or bool(tensor.sum().isfinite()) else tensor.isfinite()


def _not_finite_alike(own: Tensor, wide: Tensor) -> int:
    """Errors leave out masks and what is not finite, so those have to be the same here."""
    if own.is_complex():
        return int((own.isfinite() != wide.isfinite()).sum())
    if bool(own.sum().isfinite() & wide.sum().isfinite() & (wide.min() > MASK)):
        return 0
    first, second = widened(own), widened(wide)
    largest_held = torch.finfo(own.dtype).max
    is_near = (first == second) | (
        (first - second).abs() <= second.abs() * 4 * torch.finfo(own.dtype).eps + second.abs() * 1e-3
    )
    is_beyond = (first.abs() >= largest_held) & (second.abs() >= largest_held) & (first.sign() == second.sign())
    is_plain = first.isfinite() & second.isfinite() & (second > MASK)
    return int((~(is_plain | is_near | is_beyond | (first.isnan() & second.isnan()))).sum())


def _gain(own: Tensor, exact: Tensor) -> float:
    wide = widened(exact).flatten()
    counted = wide.isfinite() & (wide.real > MASK)
    wide, error = wide[counted], (widened(own).flatten() - wide)[counted]
    return float((error @ wide.conj()).real / wide.abs().square().sum())


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):,g}%" if 1e-4 <= share < 1e3 else f"{share:.2g}"
