"""Whether a record fits itself and its tensors, so that the code that uses a golden can take that for granted."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from gm.schema import (
    FINGERPRINT_SIZE,
    MAX_DEPTH,
    PROJECTIONS,
    STEP_LIMITS,
    STEP_PRINTS,
    Golden,
    Node,
    OutputRecord,
    Record,
    Steps,
    tensor_name,
)

if TYPE_CHECKING:
    from torch import Tensor

# By comparator: the fields that each of its outputs has, and those that each of its limits bounds. A comparator
# that reads no field by name needs no entry.
_FIELDS = {"elementwise": {""}, "pixels": {""}, "choices": {"", "scores", "generated"}}
_FIELDS |= {"masked": {"", "mask"}, "folded": {"", "moments", "lengths", "ranks", "outside"}}
_BOUNDED = {"custom": {""}, "pixels": {""}, "folded": {""}}


def flaw_in(golden: Golden) -> str | None:
    flaw = next(_flaws(golden.record, golden.tensors), None)
    inner = filter(None, [golden.reference, *map(golden.under, golden.record.under)])
    return flaw or next(filter(None, map(flaw_in, inner)), None)


def _flaws(record: Record, tensors: Mapping[str, Tensor]) -> Iterator[str]:
    if record.key.precision not in record.precisions:
        yield "it has no limits for its own precision"
    if len({output.path for output in record.outputs}) != len(record.outputs):
        yield "two outputs have one path"
    nodes = list(_nodes(record.layout, 0))
    paths = {node.path for node in nodes}
    if not all(len(node.keys) == len(node.children) for node in nodes if node.kind == "dict"):
        yield "its layout has keys without values"
    for output in record.outputs:
        if output.path not in paths and not output.is_beside:
            yield f"{output.path} is not in its layout"
        yield from _output_flaws(output, record, tensors)
    for name, rows in (("weights", record.weights), ("inputs", record.inputs)):
        if name in tensors and tuple(tensors[name].shape) != (len(rows), FINGERPRINT_SIZE):
            yield f"the fingerprints of its {name} do not fit their names"
    for accuracy in record.accuracy.values():
        errors = (*accuracy.modules.values(), *accuracy.operators.values())
        if not 0 <= (accuracy.unit or 0) < 1 or not all(error.rms > 0 and error.worst > 0 for error in errors):
            yield "the limit of a module or an operator is not above 0"
    references = filter(None, [record.reference, *record.under.values()])
    if any(each.key.precision != "fp32" or each.reference for each in references):
        yield "its reference is not one"
    if (
        record.steps
        and (record.steps.columns or STEP_PRINTS in tensors)
        and not _are_whole_steps(record.steps, tensors)
    ):
        yield "the fingerprints of its steps do not fit their names"
    if "trace/events" in tensors and not _is_whole_trace(record, tensors):
        yield "its trace does not fit its modules"


def _nodes(node: Node, depth: int) -> Iterator[Node]:
    if depth > MAX_DEPTH:
        raise ValueError(f"its layout nests more than {MAX_DEPTH} deep")
    yield node
    for child in node.children:
        yield from _nodes(child, depth + 1)


def _output_flaws(output: OutputRecord, record: Record, tensors: Mapping[str, Tensor]) -> Iterator[str]:
    if not output.limits.keys() >= set(record.precisions):
        yield f"{output.path} lacks a limit"
    if not {*output.dtypes, *output.constants} >= _FIELDS.get(output.comparator.kind, set()):
        yield f"{output.path} lacks a field"
    if not all(limit.bounds.keys() >= _BOUNDED.get(output.comparator.kind, set()) for limit in output.limits.values()):
        yield f"{output.path} lacks a bound"
    for field, dtype in output.dtypes.items():
        if str(tensors[tensor_name(output.path, field)].dtype) != f"torch.{dtype}":
            yield f"{output.path} is not of its stated dtype"
    for text in output.constants.values():
        json.loads(text)
    bounds = [bound for limit in output.limits.values() for bound in limit.bounds.values()]
    lines = filter(None, (output.tolerance, *bounds, *(bound.small for bound in bounds)))
    if not all(0 <= number < math.inf for line in lines for number in (line.rtol, line.atol)):
        yield f"{output.path} has a limit below 0"
    for field, bound in (item for limit in output.limits.values() for item in limit.bounds.items()):
        shape = tensors[tensor_name(output.path, field)].shape if field in output.dtypes else ()
        if bound.slices and not _fit(bound.slices, shape):
            yield f"the limits of the slices of {output.path} do not fit its shape"


def _fit(slices: Sequence[bytes], shape: Sequence[int]) -> bool:
    return len(slices) == len(shape) and all(
        0 < len(line) <= extent for line, extent in zip(slices, shape, strict=True)
    )


def _are_whole_steps(steps: Steps, tensors: Mapping[str, Tensor]) -> bool:
    shape = steps.count, len(steps.columns)
    return tensors[STEP_PRINTS].shape == (*shape, PROJECTIONS) and tensors[STEP_LIMITS].shape == shape


def _is_whole_trace(record: Record, tensors: Mapping[str, Tensor]) -> bool:
    events = tensors["trace/events"]
    shapes = [tuple(tensors[f"trace/{name}"].shape) for name in ("events", "prints", "noise")]
    return (
        shapes == [(len(events),), (len(events), FINGERPRINT_SIZE), (len(events), 2)]
        and tensors.get("trace/counts", events).shape == events.shape
        and str(events.dtype) in ("torch.int16", "torch.int32")
        and all(-2 * len(record.modules) <= code < 2 * len(record.modules) for code in events.tolist())
    )
