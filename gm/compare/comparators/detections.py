"""Detections: rows of boxes, scores and labels, matched one to one in any order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gm.compare.bounds import Calibration, Error
from gm.compare.comparators.base import Comparator, Fields, Sample, absent_fields, field_path, limit_of, tensors_of
from gm.compare.comparators.rows import assign, is_table, other_row_shapes, row_count, row_maxima, take_rows
from gm.compare.kernel import clipped, errors, limits, ratios
from gm.key import Precision
from gm.result import UNBOUNDED, Difference
from gm.schema import Bound, Limit, Node
from gm.tensors.kinds import is_inexact, widened
from gm.tensors.tree import Tree, fields_under

_CORE = ("boxes", "scores", "labels")
_SAME_BOX = 0.1  # of a box's longer side: about an IoU of 0.7, beyond which two rows are different objects
_OUTLIER = 10  # times the upper quartile of a probe's errors: such a pair is two proposals, not one with noise
_SHARE_FACTOR = 2  # emulated TF32 left 11 of Faster R-CNN's rows unmatched, and an H200 left 14, or 18 at fp16
_SPARE_ROWS = 3  # under coarse rounding, a swap that none of the probes happened to show
# For values that gm cannot run again: about twice what Faster R-CNN loses on an H200.
_DEFAULT_UNMATCHED: dict[Precision, float] = {"fp32": 0.0, "tf32": 0.3, "fp16": 0.4, "bf16": 0.7}


@dataclass(frozen=True)
class Matching:
    """The rows that belong together, as indices into the actual and the expected table."""

    actual: Tensor
    expected: Tensor
    ratios: Tensor  # of each pair's error to its limit


class Detections(Comparator):
    """Compare a dict of `boxes`, `scores` and `labels`, with any other per-row tensors, in any row order."""

    kind = "detections"

    def takes(self, node: Node, tree: Tree) -> bool:
        if node.kind != "dict" or not set(_CORE) <= set(node.keys):
            return False
        fields = {field: tree.leaves[path] for field, path in fields_under(node).items()}
        if not set(_CORE) <= fields.keys() or not is_table(fields):
            return False
        return [tensors_of(fields)[field].ndim for field in _CORE] == [2, 1, 1]

    def measure(self, expected: Fields, samples: Sequence[Sample], calibration: Calibration) -> Limit:
        samples = [sample for sample in samples if not _misfits("", sample.fields, expected)]
        pairs = [(sample, _match_loosely(sample.fields, expected)) for sample in samples]
        bounds = {
            field: calibration.bound(tensor, [_row_errors(field, *pair, tensor) for pair in pairs], fit_small=False)
            for field, tensor in tensors_of(expected).items()
            if is_inexact(tensor)
        }
        return limit_of(calibration, bounds, _shares(expected, samples, bounds, calibration))

    def differences(self, path: str, actual: Fields, expected: Fields, limit: Limit) -> list[Difference]:
        if misfits := _misfits(path, actual, expected):
            return misfits
        matching = match(actual, expected, limit.bounds)
        attached = [field for field in expected if field not in _CORE]
        return [
            _row_difference(path, actual, expected, matching, limit),
            *(_attached_difference(path, field, actual, expected, matching, limit) for field in attached),
        ]

    def blank(self, expected: Fields) -> Fields:
        return take_rows(expected, torch.zeros(0, dtype=torch.long))


def match(actual: Fields, expected: Fields, bounds: dict[str, Bound]) -> Matching:
    """As many pairs as possible with equal labels, and boxes and scores within their limits."""
    box, score = (_pairwise_ratio(field, actual, expected, bounds.get(field)) for field in ("boxes", "scores"))
    return _best_pairs(torch.maximum(box, score), actual, expected)


def _match_loosely(actual: Fields, expected: Fields) -> Matching:
    """Pairs that are plainly the same object, for measuring the noise before there is a limit."""
    now, before = (widened(tensors_of(fields)["boxes"]) for fields in (actual, expected))
    if not len(before) or not len(now):
        return _best_pairs(now.new_zeros(len(now), len(before)), actual, expected)
    half = before.shape[1] // 2
    side = (before[:, half : 2 * half] - before[:, :half]).abs().amax(1) + 0.01 * before.abs().max()
    box = ratios(errors(now[:, None], before[None]).amax(2), _SAME_BOX * side)
    score = _pairwise_ratio("scores", actual, expected, Bound(1.0, 0.0))
    return _best_pairs(torch.maximum(box, score), actual, expected)


def _pairwise_ratio(field: str, actual: Fields, expected: Fields, bound: Bound | None) -> Tensor:
    now, before = tensors_of(actual)[field], tensors_of(expected)[field]
    ratio = ratios(errors(now[:, None], before[None]), limits(before, bound)[None])
    return ratio.amax(2) if ratio.ndim == 3 else ratio


def _best_pairs(ratio: Tensor, actual: Fields, expected: Fields) -> Matching:
    fits = (ratio <= 1) & (tensors_of(actual)["labels"][:, None] == tensors_of(expected)["labels"][None])
    rows, columns = assign(torch.where(fits, ratio, float(sum(ratio.shape) + 1)))
    kept = fits[rows, columns]
    return Matching(rows[kept], columns[kept], ratio[rows, columns][kept])


def _row_errors(field: str, sample: Sample, matching: Matching, expected: Tensor) -> Error:
    found = torch.zeros(expected.shape, dtype=torch.float64)
    paired = errors(tensors_of(sample.fields)[field][matching.actual], expected[matching.expected])
    worst = row_maxima(paired).nan_to_num(0.0, 0.0)
    if (worst > 0).any():
        typical = worst <= _OUTLIER * worst[worst > 0].quantile(0.75, interpolation="lower")
        found[matching.expected[typical]] = paired[typical]
    return Error(sample.probe, sample.coarse, found)


def _shares(
    expected: Fields, samples: Sequence[Sample], bounds: dict[str, Bound], calibration: Calibration
) -> dict[str, float]:
    rows = max(row_count(expected), 1)
    spare = _SPARE_ROWS if calibration.rounds_itself or calibration.precision != "fp32" else 0
    spare = min(spare, rows // 4)
    matchings = [(sample.fields, match(sample.fields, expected, bounds)) for sample in samples]
    lost = max((_unmatched(fields, expected, matching, bounds) for fields, matching in matchings), default=0)
    shares = {
        "rows": (_SHARE_FACTOR * lost + spare) / rows
        if calibration.measured
        else _DEFAULT_UNMATCHED[calibration.precision]
    }
    # A mask is pasted at whole pixels, so it moves by one whenever noise takes an edge of its box across an integer.
    crossing = (
        min(0.5, 4 * max(bounds["boxes"].noise.values(), default=bounds["boxes"].atol)) if "boxes" in bounds else 0
    )
    for field in sorted(bounds.keys() - set(_CORE)):
        off = [int((_attached_ratios(field, fields, expected, m, bounds) > 1).sum()) for fields, m in matchings]
        shares[field] = min(0.5, (_SHARE_FACTOR * max(off, default=0) + math.ceil(rows * crossing)) / rows)
    return shares


def _unmatched(actual: Fields, expected: Fields, matching: Matching, bounds: dict[str, Bound]) -> int:
    lost = max(row_count(actual), row_count(expected)) - len(matching.actual)
    return 0 if lost == 1 and _swapped_at_cut_off(actual, expected, matching, bounds) else lost


def _swapped_at_cut_off(actual: Fields, expected: Fields, matching: Matching, bounds: dict[str, Bound]) -> bool:
    """A detector keeps its best N rows. Two objects tied for the last place can trade it."""
    if row_count(actual) != row_count(expected) or row_count(expected) < 2:
        return False
    now, before = _leftover(actual, matching.actual), _leftover(expected, matching.expected)
    is_last = bool(tensors_of(before)["scores"][0] == tensors_of(expected)["scores"].min())
    tied = bool(_pairwise_ratio("scores", now, before, bounds.get("scores")) <= 1)
    relabelled = {"labels": before["labels"]}
    return is_last and tied and not len(_match_loosely(now | relabelled, before).actual)


def _leftover(fields: Fields, taken: Tensor) -> Fields:
    free = torch.ones(row_count(fields), dtype=torch.bool)
    free[taken] = False
    return take_rows(fields, free.nonzero()[:, 0])


def _row_difference(path: str, actual: Fields, expected: Fields, matching: Matching, limit: Limit) -> Difference:
    lost = _unmatched(actual, expected, matching, limit.bounds)
    total, allowed = max(row_count(actual), row_count(expected)), _allowed(limit, "rows", expected)
    notes = [f"{lost} of {total} rows unmatched ({allowed} allowed)"]
    if row_count(actual) != row_count(expected):
        notes.append(f"{row_count(actual)} rows, expected {row_count(expected)}")
    if swapped := _swapped_rows(actual, expected):
        notes.append(f"{swapped} rows swapped places")
    if lost:
        notes.append(_first_loss(actual, expected, matching, limit))
    nearness = float(matching.ratios.median()) if len(matching.ratios) else 0.0
    ratio = lost / allowed if allowed else UNBOUNDED if lost else 0.0
    return Difference(
        path=path,
        kind="rows",
        ratio=max(ratio, nearness),
        detail="; ".join(filter(None, notes)),
        count=lost,
        total=total,
        source=limit.source,
    )


def _swapped_rows(actual: Fields, expected: Fields) -> int:
    matching = _match_loosely(actual, expected)
    return int((matching.actual != matching.expected).sum())


def _first_loss(actual: Fields, expected: Fields, matching: Matching, limit: Limit) -> str:
    """The first expected row that found no partner, and what is nearest to it."""
    lost = sorted(set(range(row_count(expected))) - set(matching.expected.tolist()))
    spare = tensors_of(_leftover(actual, matching.actual))
    if not lost or not len(spare["boxes"]):
        return f"row {lost[0]} is gone" if lost else ""
    row = {field: tensors_of(expected)[field][lost[0]] for field in _CORE}
    distance = errors(spare["boxes"], row["boxes"][None]).amax(1)
    at = int(distance.argmin())
    if spare["labels"][at] != row["labels"]:
        return f"the box nearest to row {lost[0]} has label {spare['labels'][at].item()}, not {row['labels'].item()}"
    score = float(errors(spare["scores"][at], row["scores"]))
    box_limit, score_limit = (float(limits(row[field], limit.bounds.get(field)).max()) for field in _CORE[:2])
    return (
        f"row {lost[0]} is off by {float(distance[at]):.3g} in its box (limit {box_limit:.2g}) "
        f"and {score:.2g} in its score (limit {score_limit:.2g})"
    )


def _attached_ratios(
    field: str, actual: Fields, expected: Fields, matching: Matching, bounds: dict[str, Bound]
) -> Tensor:
    now, before = tensors_of(actual)[field], tensors_of(expected)[field]
    rows = zip(matching.actual.tolist(), matching.expected.tolist(), strict=True)
    found = [ratios(errors(now[i], before[j]), limits(before[j], bounds.get(field))) for i, j in rows]
    return torch.tensor([float(ratio.max()) if ratio.numel() else 0.0 for ratio in found], dtype=torch.float64)


def _attached_difference(
    path: str, field: str, actual: Fields, expected: Fields, matching: Matching, limit: Limit
) -> Difference:
    ratio = _attached_ratios(field, actual, expected, matching, limit.bounds)
    now, before = tensors_of(actual)["boxes"][matching.actual], tensors_of(expected)["boxes"][matching.expected]
    off, allowed = ratio > 1, _allowed(limit, field, expected)
    excused = int(off.sum()) <= allowed and not (off & (now == before).all(1)).any()
    counted = ratio[~off] if excused else ratio
    return Difference(
        path=field_path(path, field),
        kind="rows",
        ratio=clipped(float(counted.max())) if len(counted) else 0.0,
        detail=f"differs in {int(off.sum())} of {len(off)} matched rows",
        count=int(off.sum()),
        total=len(off),
        source=limit.source,
    )


def _allowed(limit: Limit, name: str, expected: Fields) -> int:
    return math.floor(limit.shares.get(name, 0.0) * row_count(expected) + 1e-9)  # a share is rows over rows


def _misfits(path: str, actual: Fields, expected: Fields) -> list[Difference]:
    """With no rows, the shape of a row means nothing: detectors then return masks of another size."""
    absent = absent_fields(path, actual, expected)
    return absent or (other_row_shapes(path, actual, expected) if row_count(actual) and row_count(expected) else [])
