"""The plots of a failure, from its golden and the candidate that it left. No model is run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import torch
from torch import Tensor

from gm.compare.comparators.base import Fields, field_path, tensors_of
from gm.compare.comparators.custom import Custom
from gm.compare.comparators.detections import Detections, match
from gm.compare.comparators.rows import row_count
from gm.compare.differences import limit_for
from gm.compare.kernel import errors, limits, ratios
from gm.compare.outputs import Output, stored_outputs
from gm.errors import StoreError
from gm.judge.steps import step_ratios, stored_prints
from gm.key import Precision
from gm.result import Result
from gm.schema import Bound, Golden
from gm.store.pending import CandidateFile
from gm.store.store import Store
from gm.workflows.check.verdict import Subject
from gm.workflows.plot_images import images_of
from gm.workflows.plot_runs import curve_of
from gm.workflows.plots import EQUAL, HIGHEST, LOWEST, STEPS, UNLIMITED, Box, Boxes, Group, HeatMap, Plot, Plots

_OUTPUTS = 2  # per failure: the worst, and one more to tell whether the others look alike
_CELLS = 64, 128  # of a heat map, down and across: each is then at least two pixels wide on the page
_PICTURE = 8  # the last two dimensions are taken for a picture from this size; a convolution's kernel is at most 7
_BOXES = 100  # drawn of each group: as many as torchvision's R-CNNs return
_CHUNK = 1 << 20  # elements: each float64 temporary takes 8 MB


def plots_of(store: Store, result: Result) -> Plots:
    paths = [difference.path for difference in result.differences if difference.kind != "structure"]
    if (not paths and result.step is None) or result.precision is None:
        return Plots()
    if result.diagnosis and result.diagnosis.step_ratios:
        return Plots(step_ratios=result.diagnosis.step_ratios)
    try:
        actual, expected = _goldens(store, result)
    except StoreError as error:
        return Plots(absent=str(error))
    shared = None if expected.reference else Subject.of(store, result.case).baseline_golden
    reference = expected.reference or (shared.reference if shared else None)
    found = _of_outputs(result, paths, actual, expected, reference)
    if result.step is None:
        return found
    return Plots(
        tuple(plot for plot in found.plots if math.prod(plot.shape) > 1),  # the curve shows a single number
        curve=curve_of(_built_in(actual), _built_in(expected)),
        step_ratios=_step_ratios(actual.reference, reference),
    )


def _step_ratios(new: Golden | None, old: Golden | None) -> tuple[float, ...]:
    return tuple(step_ratios(stored_prints(new), old)) if new and old and new.record.steps and old.record.steps else ()


def _of_outputs(
    result: Result, paths: Sequence[str], actual: Golden, expected: Golden, reference: Golden | None
) -> Plots:
    assert result.precision is not None
    precision = result.precision
    if paths and result.differences[0].check == "reference":
        if actual.reference is None or reference is None:
            return Plots(absent="The float64 results are not at hand.")
        actual, expected, precision = actual.reference, reference, "fp32"
    plots = tuple(itertools.islice(_plots(paths, actual, expected, precision), _OUTPUTS))
    plots = (*plots[:1], *(msgspec.structs.replace(plot, images=None) for plot in plots[1:]))  # they take room
    return Plots(plots, None if plots else "This output is not compared element by element.")


def _goldens(store: Store, result: Result) -> tuple[Golden, Golden]:
    if not result.candidates:
        raise StoreError("The check left no candidate, so its values are not at hand.")
    candidate = CandidateFile.open(store.project.root / result.candidates[0])
    for entry in store.entries(result.case):
        if entry.stamp == candidate.provenance.against:
            return candidate.load(), store.read(entry)
    raise StoreError("The golden has changed since the check.")


def _plots(paths: Sequence[str], actual: Golden, expected: Golden, precision: Precision) -> Iterator[Plot]:
    now, before = _built_in(actual), _built_in(expected)
    owners = {
        name: output.path
        for output in before.values()
        for field in ("", *output.fields)
        for name in _names(output, field)
    }
    for owner in dict.fromkeys(owners[path] for path in paths if owners.get(path) in now):
        output, golden = now[owner], before[owner]
        bounds = limit_for(output, golden, precision).bounds
        if isinstance(golden.comparator, Detections):
            yield _detections(owner, output.fields, golden.fields, bounds)
        else:
            yield from _fields(output, golden, bounds)


def _names(output: Output, field: str) -> list[str]:
    """What a difference may call a field. The scores of a choice keep the path that they have in the result."""
    scores = output.comparator.spec.options.get("scores")
    return [field_path(output.path, field), *([str(scores)] if scores else [])]


def _built_in(golden: Golden) -> dict[str, Output]:
    """A user's own comparator gives one distance, and no error per element."""
    kept = tuple(output for output in golden.record.outputs if output.comparator.kind != Custom.kind)
    return stored_outputs(Golden(msgspec.structs.replace(golden.record, outputs=kept), golden.tensors)).by_path


def _fields(actual: Output, expected: Output, bounds: dict[str, Bound]) -> Iterator[Plot]:
    before = tensors_of(expected.fields)
    for field, tensor in tensors_of(expected.comparator.lined_up(actual.fields, expected.fields)).items():
        if field in before and tensor.shape == before[field].shape and tensor.numel():
            pieces = zip(tensor.reshape(-1).split(_CHUNK), before[field].reshape(-1).split(_CHUNK), strict=True)
            levels = torch.cat([_levels(ratios(errors(a, e), limits(e, bounds.get(field)))) for a, e in pieces])
            if levels.max() > 0:
                path, heat_map = _names(expected, field)[-1], _heat_map(levels.view(tensor.shape))
                images = images_of(tensor, before[field])
                yield Plot(path, tuple(tensor.shape), _histogram(levels), heat_map, images=images)


def _levels(ratio: Tensor) -> Tensor:
    levels = (ratio.log10() * STEPS).ceil().clamp(LOWEST, HIGHEST)
    return levels.masked_fill(ratio == 0, EQUAL).masked_fill(ratio.isinf(), UNLIMITED).to(torch.int8)


def _histogram(levels: Tensor) -> dict[int, int]:
    counts = torch.bincount((levels - EQUAL).to(torch.uint8)).tolist()
    return {level: count for level, count in enumerate(counts, EQUAL) if count}


def _heat_map(levels: Tensor) -> HeatMap | None:
    """Blocks keep their worst element, so that one bad element in a billion still shows."""
    dims = [dim for dim, size in enumerate(levels.shape) if size > 1]
    if not dims:
        return None
    is_picture = len(dims) > 2 and min(levels.shape[dim] for dim in dims[-2:]) >= _PICTURE
    down, across = (dims[-2:-1], dims[-1:]) if is_picture else (dims[:1], dims[1:]) if dims[1:] else ([], dims)
    height, width = (math.prod(levels.shape[dim] for dim in axis) for axis in (down, across))
    grid, per_cell = levels.reshape(-1, height, width).amax(0).numpy(), levels.numel() // (height * width)
    for axis, most in enumerate(_CELLS):
        step = math.ceil(grid.shape[axis] / most)
        grid, per_cell = np.maximum.reduceat(grid, np.arange(0, grid.shape[axis], step), axis), per_cell * step
    return HeatMap(tuple(map(tuple, grid.tolist())), _axis(down, height), _axis(across, width), per_cell)


def _axis(dims: Sequence[int], size: int) -> str:
    if not dims:
        return ""
    return f"dim {dims[0]} ({size:,})" if len(dims) == 1 else f"dims {dims[0]} to {dims[-1]} ({size:,})"


def _detections(path: str, actual: Fields, expected: Fields, bounds: dict[str, Bound]) -> Plot:
    matching = match(actual, expected, bounds)
    kept, found = set(matching.expected.tolist()), set(matching.actual.tolist())
    gone, new = set(range(row_count(expected))) - kept, set(range(row_count(actual))) - found
    unmatched = torch.full((max(len(gone), len(new)),), math.inf, dtype=matching.ratios.dtype, device="cpu")
    return Plot(
        path,
        tuple(tensors_of(expected)["boxes"].shape),
        _histogram(_levels(torch.cat([matching.ratios, unmatched]))),
        boxes=Boxes(_group(expected, kept), _group(expected, gone), _group(actual, new)),
    )


def _group(fields: Fields, rows: set[int]) -> Group:
    corners, labels, scores = (tensors_of(fields)[field].tolist() for field in ("boxes", "labels", "scores"))
    drawable = [row for row in sorted(rows) if _is_drawable(corners[row])]
    best = sorted(drawable, key=lambda row: -scores[row])[:_BOXES]
    return Group(len(rows), tuple(Box(tuple(corners[row]), str(labels[row]), scores[row]) for row in best))


def _is_drawable(box: Sequence[float]) -> bool:
    """Rotated and 3D boxes have more numbers, and most boxes of another format are not in this order."""
    return len(box) == 4 and all(map(math.isfinite, box)) and box[0] <= box[2] and box[1] <= box[3]
