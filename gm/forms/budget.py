"""Judging a form that is lossy on purpose: by the RMS of its error, as a share of the output's."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec
import torch
from torch import Tensor

from gm.compare.comparators.base import field_path, leaf_difference, tensors_of
from gm.compare.differences import failures, metrics_of
from gm.compare.kernel import clipped
from gm.compare.magnitudes import mask_threshold
from gm.compare.outputs import Output, Outputs, stored_outputs
from gm.compare.recorded import as_recorded
from gm.key import Precision
from gm.names import output_name
from gm.result import UNBOUNDED, Difference
from gm.schema import GRADIENTS, Bound, Golden, Site
from gm.tensors.kinds import comparable, is_inexact, widened

_BY_POSITION = ("elementwise", "masked", "sketch")  # comparators whose fields line up element by element
_LOSSLESS = 1e-6  # an RMS error that float32's own rounding explains
_PART_BUDGETS = 8  # times the budget: with int8 or int4 weights, that of three models was 1.5 to 4.5 times the whole's
_MOST_OF_A_PART = 0.75  # of its size, so that one which is lost fails under any usual budget
_LEAST_IN_A_PART = 4  # elements
_FAINT = 0.02  # of the typical gradient: five roundings of bfloat16
_DEVIATIONS = 4  # rows are matched under a limit for each element, and 1 normal error in 16,000 exceeds 4 RMS


def spent(outputs: Outputs, golden: Golden, precision: Precision, budget: float) -> list[Difference]:
    """How much of the budget each output takes, worst first, whether it is over or not."""
    outputs = as_recorded(outputs, golden)
    loose = outputs.without_tolerance()
    if broken := [each for each in failures(loose, golden, precision, check_dtypes=False) if each.kind == "structure"]:
        return broken
    stored = stored_outputs(golden, metrics_of(outputs))
    gradients = (
        each for output in stored if output.site.role == "gradient" for each in tensors_of(output.fields).values()
    )
    typical = _typical(filter(is_inexact, gradients))
    found = [
        msgspec.structs.replace(difference, source="budget", site=expected.site)
        for expected in stored
        for difference in _differences(
            outputs.by_path[expected.path], expected, precision, budget, typical * (expected.site.role == "gradient")
        )
    ]
    return sorted(found, key=lambda difference: -difference.ratio)


def spent_by_gradients(own: Mapping[str, Tensor], eager: Mapping[str, Tensor], budget: float) -> list[Difference]:
    """The same for the first step of a run. A weight that the form has frozen or renamed shows in what that yields."""
    typical, found = _typical(eager.values()), []
    for name in (name for name in eager if name in own):
        difference = _of_values(f"{GRADIENTS}.{name}", own[name], eager[name], budget, typical)
        found.append(msgspec.structs.replace(difference, source="budget", site=Site.of_gradient(name, 0)))
    return found


def doubts(outputs: Outputs, used: Sequence[Difference], budget: float) -> Iterator[str]:
    """Why a pass within the budget may say little. `outputs` are the expected ones."""
    errors = [each.error for each in used if each.error is not None]
    is_whole = False
    for output in outputs:
        for field, tensor in tensors_of(output.fields).items():
            is_whole |= not is_inexact(tensor)
            if not is_inexact(tensor) and tensor.numel() and output.comparator.kind in _BY_POSITION:
                others = 1 - int(comparable(tensor).unique(return_counts=True)[1].max()) / tensor.numel()
                if 0 < others <= budget:
                    name = output_name(field_path(output.path, field))
                    yield f"A constant would fit the budget in place of {name}. Return the scores behind it too."
    if errors and not is_whole and max(errors) < _LOSSLESS:
        yield "The form has a budget and loses nothing. Make sure that it converts some layer."


def rms_of(tensor: Tensor) -> float:
    """Without the values of a mask, which would drown the others."""
    size = widened(comparable(tensor)).abs()
    size = size[size < mask_threshold(size)]
    return float(size.square().mean().sqrt()) if size.numel() else 0.0


def squared_error(outputs: Outputs, exact: Outputs) -> float:
    """The sum of the squared relative errors of all floating-point tensors. One of another shape counts as 1."""
    total = 0.0
    for expected in exact:
        own = tensors_of(outputs.by_path[expected.path].fields) if expected.path in outputs.by_path else {}
        for field, tensor in tensors_of(expected.fields).items():
            if is_inexact(tensor):
                is_alike = field in own and own[field].shape == tensor.shape
                total += min(_error(own[field], tensor), 1 / torch.finfo(torch.float32).eps) ** 2 if is_alike else 1
    return total


def _differences(
    actual: Output, expected: Output, precision: Precision, budget: float, typical: float
) -> Iterator[Difference]:
    comparator, limit = expected.comparator, expected.limits[precision]
    if comparator.kind not in _BY_POSITION:
        floats = {field: tensor for field, tensor in tensors_of(expected.fields).items() if field in limit.bounds}
        bounds = {field: Bound(0, _DEVIATIONS * budget * rms_of(tensor)) for field, tensor in floats.items()}
        shares = {kind: max(share, budget) for kind, share in limit.shares.items()}
        wide = msgspec.structs.replace(limit, bounds=limit.bounds | bounds, shares=shares)
        yield from comparator.differences(expected.path, actual.fields, expected.fields, wide)
        return
    for field, leaf in comparator.lined_up(actual.fields, expected.fields).items():
        path, before = field_path(expected.path, field), expected.fields[field]
        if not isinstance(leaf, Tensor) or not isinstance(before, Tensor) or not before.numel():
            yield leaf_difference(path, leaf, before, None, "budget")
        elif is_inexact(before):
            yield _of_values(path, leaf, before, budget, typical)
        else:
            share = float((comparable(leaf) != comparable(before)).double().mean())
            yield _over(path, share, budget, "{} of its elements differ")


def _of_values(path: str, actual: Tensor, expected: Tensor, budget: float, typical: float) -> Difference:
    """A gradient that is zero but for rounding, as that of a key's bias, is set against the `typical` one."""
    if rms_of(expected) < _FAINT * typical:
        error = float(widened(actual).sub(widened(expected)).abs().square().mean().sqrt().nan_to_num(math.inf))
        return _over(path, error / typical, budget, "an RMS error of {} of a typical gradient")
    whole = _over(path, _error(actual, expected), budget, "an RMS error of {} of its size")
    most = max(min(_PART_BUDGETS * budget, _MOST_OF_A_PART), 2 * budget)
    part = _over(path, _worst_part(actual, expected), most, "an RMS error of {} in one row, column or channel")
    return part if part.failed and not whole.failed else whole


def _typical(gradients: Iterable[Tensor]) -> float:
    return statistics.median_high([*map(rms_of, gradients)] or [0.0])


def _over(path: str, error: float, budget: float, words: str) -> Difference:
    detail = (
        words.format(f"{100 * error:.3g}%")
        if error < UNBOUNDED
        else "a new NaN or infinity, a lost mask, or values for zeros"
    )
    ratio = clipped(error / budget)
    return Difference(path=path, kind="distance", ratio=ratio, detail=detail, error=clipped(error), limit=budget)


def _worst_part(actual: Tensor, expected: Tensor) -> float:
    """Beside the part's own size, or the typical one if that is larger. The parts are the slices, and the last axis."""
    before = widened(comparable(expected))
    counted = before.abs() < mask_threshold(before.abs())
    errors, sizes = (
        each.abs().masked_fill(~counted, 0).square() for each in (widened(comparable(actual)) - before, before)
    )
    axes = range(before.ndim)
    worst = 0.0
    for summed in {*(tuple(other for other in axes if other != axis) for axis in axes), tuple(axes[-1:])} - {()}:
        if math.prod(before.shape[axis] for axis in summed) >= _LEAST_IN_A_PART:
            size = sizes.sum(summed)
            worst = max(worst, float((errors.sum(summed) / size.clamp(min=float(size.mean()))).nan_to_num(0).max()))
    return worst**0.5


def _error(actual: Tensor, expected: Tensor) -> float:
    """A mask has to stay a mask, and a NaN a NaN, and neither counts otherwise."""
    now, before = widened(comparable(actual)), widened(comparable(expected))
    threshold = mask_threshold(before.abs())
    counted = before.abs() < threshold
    is_kept = (now == before) | (now.isnan() & before.isnan()) | ((now - before).abs() < before.abs() / 2)
    if not bool((is_kept | counted).all()) or not bool(now[counted].isfinite().all()):
        return math.inf
    error, size = float((now - before)[counted].abs().norm()), float(before[counted].abs().norm())
    return error / size if size else math.inf if error else 0.0
