"""The first test: in float64, both sides give the same."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import torch
from torch import Tensor

from gm.compare.bounds import Calibration
from gm.compare.comparators.base import tensors_of
from gm.compare.comparators.custom import Custom
from gm.compare.differences import at_site
from gm.compare.kernel import all_close
from gm.compare.outputs import Output, Outputs
from gm.compare.sharpness import least_failing
from gm.judge.steps import ZERO_GRADIENT
from gm.judge.ties import SEARCH_BITS, tips
from gm.limits import FINE, FLOAT32_UNIT
from gm.measure.reference import as_stored
from gm.measure.trials import Trial, limit_from
from gm.result import Difference
from gm.run.nudge import LAST_BIT, Nudge
from gm.same.constants import Reference, reconciled
from gm.same.gradients import largest_gradient
from gm.same.pair import Pair
from gm.schema import Limit
from gm.tensors.blocks import some_of
from gm.tensors.kinds import comparable, is_inexact, widened

_CLOSE = FINE.floor(FLOAT32_UNIT)  # no measured limit is tighter, so results that are this close need none
_ROUGH = 2.0**-10  # a nudge that tips the roundings of TF32 and many of bfloat16, and whose square is below `_CLOSE`
_COARSE = 2.0**-6  # for a kernel that takes 16 bits: values that have no more must move by a step of theirs
_SAMPLED = 1_021  # elements, for a median
_TRIES = 6  # each tips a tied decision every other time


@dataclass(frozen=True)
class Agreement:
    differences: list[Difference]
    actual: Reference
    expected: Reference
    sees: float = 2 * _CLOSE


def references_agree(pair: Pair) -> Agreement:
    """Both sides have to have some sight."""
    plain = Reference(pair.actual), Reference(pair.expected)
    judge = _Judge(pair)
    found = [judge.agreement(*plain)]
    others = reconciled(pair.actual, pair.expected)
    while found[-1].differences and (references := next(others, None)):
        found.append(judge.agreement(*references))
    if not found[-1].differences:
        return found[-1]
    best = max(found[1:] or found, key=lambda each: each.actual.undone + each.expected.undone)
    return dataclasses.replace(best, differences=[]) if judge.is_a_tie(best) else best


class _Judge:
    def __init__(self, pair: Pair) -> None:
        self._pair, self._limits = pair, dict[str, Limit]()
        self._least = ZERO_GRADIENT * largest_gradient(pair.expected.exact)

    def agreement(self, actual: Reference, expected: Reference) -> Agreement:
        found = list(self._differences(actual.outputs, expected.outputs))
        limits = ((self._own[path], limit) for path, limit in self._limits.items() if not self._own[path].is_beside)
        sees = max([2 * _CLOSE, *(least_failing(*each, ignore_faint=True) for each in limits)])
        return Agreement(sorted(found, key=lambda each: (each.site.order, -each.ratio)), actual, expected, sees)

    def is_a_tie(self, failed: Agreement) -> bool:
        """Whether other last bits tip a decision of one side, which then agrees with the other."""
        for reference in (failed.actual, failed.expected):
            taken = reference.side.float64.run().decisions.taken
            nudges = (Nudge(n // 2, (-1) ** n * SEARCH_BITS * LAST_BIT / 4) for n in range(_TRIES))
            for number, nudge in enumerate(nudges if taken else ()):
                tip = next(tips([functools.partial(reference.run, nudge=nudge)], taken), None)
                if tip is None and number == 1:
                    break
                if tip:
                    both = (
                        (tip.outputs, failed.expected.outputs)
                        if reference is failed.actual
                        else (failed.actual.outputs, tip.outputs)
                    )
                    if not any(self._differences(*both)):
                        return True
        return False

    def _differences(self, actual: Outputs, expected: Outputs) -> Iterator[Difference]:
        own, theirs = self._pair.together(actual, expected)
        for output in own:
            other = theirs.by_path.get(output.path)
            least = self._least * (output.site.role == "gradient")
            if other is None or output.tolerance or _is_close(output, other, least):
                continue
            real = self._pair.expected.real.by_path.get(output.path)
            shown = other if isinstance(other.comparator, Custom) else as_stored(other, real)  # its limit is float64's
            found = other.comparator.differences(output.path, output.fields, shown.fields, self._limit(output, least))
            failed = (msgspec.structs.replace(each, check="reference") for each in found if each.failed)
            yield from at_site(output.site, failed)

    @functools.cached_property
    def _own(self) -> dict[str, Output]:
        """The results around which the noise is measured."""
        side = self._pair.probed
        assert side is not None
        return (
            self._pair.laid_out(self._pair.actual, self._pair.actual.exact).by_path
            | self._pair.laid_out(side, side.exact).by_path
        )

    def _limit(self, output: Output, least: float) -> Limit:
        if output.path not in self._limits:
            own = self._own.setdefault(output.path, output)
            rough = [trial for trial in self._rough if _is_rough(own, trial)]
            calibration = Calibration("fp32", exact_rows=True, local=not rough, least=least)
            self._limits[output.path] = limit_from(own, [*self._pair.nudges, *rough], calibration)
        return self._limits[output.path]

    @functools.cached_property
    def _rough(self) -> list[Trial]:
        """The rounding of kernels that gm cannot see: what is left of a nudge one way and the same nudge back."""
        found = []
        for side in (each for each in (self._pair.actual, self._pair.expected) if each.sight == "part"):
            size = _COARSE if side.float64.run().coarse else _ROUGH
            passes = [side.nudged(Nudge(0, each)) for each in (size, -size)] + [side.exact]
            up, down, plain = (self._pair.laid_out(side, each).by_path for each in passes)
            moved = {
                path: _plus_bend(own, up[path], down[path], plain[path])
                for path, own in self._own.items()
                if all(path in each for each in (up, down, plain))
            }
            found.append(Trial("kernel", True, Outputs(side.exact.layout, moved)))
        return found


def _plus_bend(own: Output, up: Output, down: Output, plain: Output) -> Output:
    fields = dict(own.fields)
    for field, tensor in tensors_of(own.fields).items():
        parts = [tensors_of(each.fields).get(field) for each in (up, down, plain)]
        alike = [widened(each) for each in parts if each is not None and each.shape == tensor.shape]
        if is_inexact(tensor) and len(alike) == len(parts):
            fields[field] = widened(tensor) + (alike[0] + alike[1] - 2 * alike[2])
    return dataclasses.replace(own, fields=fields)


def _is_rough(own: Output, trial: Trial) -> bool:
    other = trial.outputs.by_path.get(own.path)
    return other is not None and not _is_close(other, own, 0.0)


def _is_close(actual: Output, expected: Output, least: float) -> bool:
    if actual.fields.keys() != expected.fields.keys():
        return False
    pairs = ((leaf, expected.fields[field]) for field, leaf in actual.fields.items())
    return all(
        _is_each_close(own, other, least)
        if isinstance(own, Tensor) and isinstance(other, Tensor)
        else own is other or (isinstance(own, str) and own == other)
        for own, other in pairs
    )


def _is_each_close(actual: Tensor, expected: Tensor, least: float) -> bool:
    """Beside its own size, and the least of the sizes of its row, its column and the typical element."""
    if actual.shape != expected.shape or not (is_inexact(actual) or is_inexact(expected)):
        return actual.shape == expected.shape and bool((comparable(actual) == comparable(expected)).all())
    common = torch.complex128 if actual.is_complex() or expected.is_complex() else torch.float64
    actual, expected = actual.to(common), expected.to(common)
    if all_close(actual, expected, _CLOSE, least, equal_nan=True):
        return True
    size = expected.abs().nan_to_num_(0, 0)
    some = some_of(size, _SAMPLED)
    scale = some[some > 0].median().nan_to_num(0)
    for axis in range(size.ndim if size.ndim > 1 else 0):
        scale = torch.minimum(scale, size.mean([each for each in range(size.ndim) if each != axis], keepdim=True))
    is_near = (actual - expected).abs() <= size.add_(scale).mul_(_CLOSE).add_(least)
    return bool((is_near | (actual == expected)).all())
