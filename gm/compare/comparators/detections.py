"""Detections: rows of boxes, scores and labels, matched one to one in any order.

Three things are excused: unmatched rows, if the probes lost rows too; another object in a last row whose score is tied;
and a pasted mask that has moved by a pixel. The reference check excuses only the last.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import torch
from torch import Tensor

from gm.compare.bounds import Calibration, Error
from gm.compare.comparators.base import (
    Comparator,
    Fields,
    Sample,
    absent_fields,
    field_difference,
    field_path,
    leaf_difference,
    tensors_of,
)
from gm.compare.comparators.pasted import crossed, is_pasted, looks_shifted, without_shift
from gm.compare.comparators.rows import assign, is_table, other_row_shapes, row_count, row_maxima, take_rows
from gm.compare.kernel import errors, limits, ratios
from gm.compare.weakest import least_change
from gm.key import Precision
from gm.limits import FINE
from gm.result import UNBOUNDED, Difference
from gm.schema import Bound, Limit, Node
from gm.tensors.kinds import is_float8, is_inexact, widened
from gm.tensors.tree import Tree, fields_under

_CORE = ("boxes", "scores", "labels")
_SAME_BOX = 0.1  # of a box's longer side: about an IoU of 0.7, beyond which two rows are different objects
_OUTLIER = 10  # times the upper quartile of a probe's errors: such a pair is two proposals, not one with noise
_FLOAT32_NOISE = 2**-15  # of the largest coordinate: about twice the worst drift of healthy float32 models
_TIED = 100  # a box that moved this many times more than the scores did is another one with the same score
_MOST_FREE = 0.75  # of the rows, unless a probe lost more: a fault in every row must fail. bf16's default is 0.7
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
    replaces = "picks"  # there are thousands of close calls, and the rows show their products

    def takes(self, node: Node, tree: Tree) -> bool:
        if node.kind != "dict" or not set(_CORE) <= set(node.keys):
            return False
        fields = {field: tree.leaves[path] for field, path in fields_under(node).items()}
        if not set(_CORE) <= fields.keys() or not is_table(fields):
            return False
        return [tensors_of(fields)[field].ndim for field in _CORE] == [2, 1, 1]

    def bounds(self, expected: Fields, samples: Sequence[Sample], calibration: Calibration) -> dict[str, Bound]:
        samples = [sample for sample in samples if not _misfits("", sample.fields, expected)]
        floats = {field: tensor for field, tensor in tensors_of(expected).items() if is_inexact(tensor)}

        def bound(field: str, matchings: list[Matching]) -> Bound:
            found = [_row_errors(field, *pair, expected, calibration) for pair in zip(samples, matchings, strict=True)]
            return calibration.bound(floats[field], found, fit_small=field not in _CORE)

        same = [_same_objects(sample, expected, calibration) for sample in samples]
        core = {field: bound(field, same) for field in floats if field in _CORE}
        matched = [match(sample.fields, expected, core) for sample in samples]
        return {field: core.get(field) or bound(field, matched) for field in floats}

    def shares(
        self, expected: Fields, samples: Sequence[Sample], bounds: dict[str, Bound], calibration: Calibration
    ) -> dict[str, float]:
        if not calibration.measured:
            return {"rows": _DEFAULT_UNMATCHED[calibration.precision]}
        rows = max(row_count(expected), 1)
        spare = min(_SPARE_ROWS, rows // 4) if calibration.rounds_itself or calibration.precision != "fp32" else 0
        tables = [sample.fields for sample in samples if not _misfits("", sample.fields, expected)]
        lost = max((_unmatched(t, expected, match(t, expected, bounds), bounds, ties=True) for t in tables), default=0)
        return {"rows": min(_SHARE_FACTOR * lost + spare, max(lost, math.floor(_MOST_FREE * rows))) / rows}

    def differences(self, path: str, actual: Fields, expected: Fields, limit: Limit) -> list[Difference]:
        if misfits := _misfits(path, actual, expected):
            return misfits
        matching = match(actual, expected, limit.bounds)
        attached = [field for field in expected if field not in _CORE]
        return [
            _row_difference(path, actual, expected, matching, limit),
            *(_attached_difference(path, field, actual, expected, matching, limit) for field in attached),
        ]

    def sees(self, expected: Fields, limit: Limit, *, ignore_faint: bool) -> float:
        if _allowed(limit, expected) or (_excuses_ties(limit) and _tied_for_last(expected, limit.bounds).any()):
            return UNBOUNDED
        bounded = ((tensors_of(expected)[field], bound) for field, bound in limit.bounds.items())
        return max((least_change(tensor, bound, ignore_faint=ignore_faint) for tensor, bound in bounded), default=0.0)

    def blank(self, expected: Fields) -> Fields:
        return take_rows(expected, torch.zeros(0, dtype=torch.long, device="cpu"))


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


def _same_objects(sample: Sample, expected: Fields, calibration: Calibration) -> Matching:
    """The pairs that differ by noise alone, and not because a tie gave the row to an overlapping object."""
    loose = _match_loosely(sample.fields, expected)
    if not len(loose.actual):
        return loose
    box, score = (_relative_errors(field, sample.fields, expected, loose) for field in _CORE[:2])
    same = torch.ones_like(box, dtype=torch.bool)
    if _is_fine(sample, tensors_of(expected)["boxes"], calibration):
        same = box <= max(_FLOAT32_NOISE, _TIED * float(score.median()))
    for error in (box, score):
        if len(moved := error[same & (error > 0)]):
            same &= error <= _OUTLIER * moved.quantile(0.75, interpolation="lower")
    return Matching(loose.actual[same], loose.expected[same], loose.ratios[same])


def _relative_errors(field: str, actual: Fields, expected: Fields, matching: Matching) -> Tensor:
    """The largest error of each pair, as a share of the field's largest value."""
    now, before = tensors_of(actual)[field], tensors_of(expected)[field]
    worst = row_maxima(errors(now[matching.actual], before[matching.expected])).nan_to_num(0.0, 0.0)
    return worst / (float(widened(before).abs().nan_to_num(0.0, 0.0).max()) or 1)


def _is_fine(sample: Sample, tensor: Tensor, calibration: Calibration) -> bool:
    return is_inexact(tensor) and calibration.rule(tensor.dtype, sample.coarse, math.inf) == FINE


def _row_errors(field: str, sample: Sample, matching: Matching, expected: Fields, calibration: Calibration) -> Error:
    now, before = tensors_of(sample.fields)[field], tensors_of(expected)[field]
    found, seen = (
        torch.zeros(before.shape, dtype=torch.float64, device="cpu"),
        torch.zeros(len(before), dtype=torch.bool, device="cpu"),
    )
    shifted = _shifted_rows(field, sample.fields, expected, matching)
    for i, j in zip(matching.actual.tolist(), matching.expected.tolist(), strict=True):
        if j not in shifted or not (_is_fine(sample, before, calibration) or looks_shifted(now[i], before[j])):
            found[j], seen[j] = errors(now[i], before[j]), True
    if calibration.local and found.numel():  # a row that this sample says nothing of may be as noisy as any
        found[~seen] = float(found.nan_to_num(0.0, 0.0).max())
    return sample.error(found)


def _shifted_rows(field: str, actual: Fields, expected: Fields, matching: Matching) -> set[int]:
    """The expected rows in which this field is a pasted mask, and its box has crossed a whole pixel."""
    now, before = tensors_of(actual)["boxes"], tensors_of(expected)["boxes"]
    if not len(matching.actual) or tensors_of(expected)[field].ndim < 3 or before.shape[1] != 4:
        return set()
    rows = matching.expected[crossed(now[matching.actual], before[matching.expected])]
    return set(rows.tolist()) if len(rows) and is_pasted(tensors_of(expected)[field], before) else set()


def _unmatched(actual: Fields, expected: Fields, matching: Matching, bounds: dict[str, Bound], *, ties: bool) -> int:
    lost = max(row_count(actual), row_count(expected)) - len(matching.actual)
    return 0 if lost == 1 and ties and _swapped_at_cut_off(actual, expected, matching, bounds) else lost


def _tied_for_last(expected: Fields, bounds: dict[str, Bound]) -> Tensor:
    """Which rows share the lowest score with another row, within its limit."""
    scores = tensors_of(expected)["scores"]
    if len(scores) < 2:
        return torch.zeros(len(scores), dtype=torch.bool, device="cpu")
    tied = errors(scores, widened(scores).min()) <= limits(scores, bounds.get("scores"))
    return tied & (tied.sum() > 1)


def _swapped_at_cut_off(actual: Fields, expected: Fields, matching: Matching, bounds: dict[str, Bound]) -> bool:
    """A detector keeps its best N rows. Where the golden's last ones are tied, a third object may be tied too."""
    if row_count(actual) != row_count(expected):
        return False
    now, before = _leftover(actual, matching.actual), _leftover(expected, matching.expected)
    lost = _tied_for_last(expected, bounds).index_fill(0, matching.expected, False)
    if not lost.any() or float(_pairwise_ratio("scores", now, expected, bounds.get("scores"))[0, lost]) > 1:
        return False
    is_repeat = len(match(now, expected, bounds).actual) > 0
    return not is_repeat and not len(_match_loosely(now | {"labels": before["labels"]}, before).actual)


def _leftover(fields: Fields, taken: Tensor) -> Fields:
    free = torch.ones(row_count(fields), dtype=torch.bool, device="cpu")
    free[taken] = False
    return take_rows(fields, free.nonzero()[:, 0])


def _row_difference(path: str, actual: Fields, expected: Fields, matching: Matching, limit: Limit) -> Difference:
    lost = _unmatched(actual, expected, matching, limit.bounds, ties=_excuses_ties(limit))
    total, allowed = max(row_count(actual), row_count(expected)), _allowed(limit, expected)
    notes = [f"{lost} of {total} rows unmatched ({allowed} allowed)"]
    if row_count(actual) != row_count(expected):
        notes.append(f"{row_count(actual)} rows, expected {row_count(expected)}")
    if swapped := _swapped_rows(actual, expected):
        notes.append(f"{swapped} rows swapped places")
    if lost:
        notes += [_first_loss(actual, expected, matching, limit), _twins(actual, expected, matching, limit)]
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
    box_limit, score_limit = (
        float(limits(tensors_of(expected)[field], limit.bounds.get(field))[lost[0]].max()) for field in _CORE[:2]
    )
    return (
        f"row {lost[0]} is off by {float(distance[at]):.3g} in its box (limit {box_limit:.2g}) "
        f"and {score:.2g} in its score (limit {score_limit:.2g})"
    )


def _twins(actual: Fields, expected: Fields, matching: Matching, limit: Limit) -> str:
    """Say so if the lost rows look like the other side of a tie. One shift of them all does not."""
    now = _leftover(actual, matching.actual)
    twins = _match_loosely(now, expected)
    tied = _pairwise_ratio("scores", now, expected, limit.bounds.get("scores"))[twins.actual, twins.expected] <= 1
    if not 0 < int(tied.sum()) == row_count(now) == row_count(expected) - len(matching.expected):
        return ""
    before = tensors_of(expected)["boxes"]
    moves = widened(tensors_of(now)["boxes"][twins.actual]) - widened(before[twins.expected])
    room = 2 * float(limits(before, limit.bounds.get("boxes")).max())
    if len(moves) > 1 and float((moves - moves[0]).abs().max()) <= room:
        return "all of them moved by the same amount"
    return "only the boxes differ, and they overlap, as also when NMS breaks a tie of scores the other way"


def _attached_difference(
    path: str, field: str, actual: Fields, expected: Fields, matching: Matching, limit: Limit
) -> Difference:
    """Another field of the matched rows, element by element."""
    now, before = tensors_of(actual)[field], tensors_of(expected)[field]
    lined_up = before.to(before.dtype if now.dtype == before.dtype else widened(now[:0]).dtype, copy=True)
    shifted = _shifted_rows(field, actual, expected, matching)
    for i, j in zip(matching.actual.tolist(), matching.expected.tolist(), strict=True):
        lined_up[j] = without_shift(now[i], before[j]) if j in shifted else now[i]
    bound, total = limit.bounds.get(field), len(matching.expected)
    compare = field_difference if is_float8(before) else leaf_difference  # a pasted mask moves as a whole with its box
    found = compare(field_path(path, field), lined_up, before, bound, limit.source)
    if found.index is None:
        return found
    off = int((row_maxima(ratios(errors(lined_up, before), limits(before, bound))) > 1).sum()) if found.failed else 0
    worst = f"; worst at {list(found.index)}: {found.actual}, expected {found.expected}" if off else ""
    detail = f"differs in {off} of {total} matched rows{worst}"
    return msgspec.structs.replace(found, kind="rows", detail=detail, count=off, total=total)


def _excuses_ties(limit: Limit) -> bool:
    """A limit that was measured for exact rows has no share, not even one of 0."""
    return "rows" in limit.shares


def _allowed(limit: Limit, expected: Fields) -> int:
    return math.floor(limit.shares.get("rows", 0.0) * row_count(expected) + 1e-9)  # a share is rows over rows


def _misfits(path: str, actual: Fields, expected: Fields) -> list[Difference]:
    """With no rows, the shape of a row means nothing: detectors then return masks of another size."""
    absent = absent_fields(path, actual, expected)
    return absent or (other_row_shapes(path, actual, expected) if row_count(actual) and row_count(expected) else [])
