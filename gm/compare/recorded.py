"""A result under the paths and in the layout that a golden has."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import msgspec
import torch

from gm.compare.alignment import paired
from gm.compare.comparators.base import tensors_of
from gm.compare.outputs import Output, Outputs, to_records
from gm.compare.parameters import Gradient, Part, Weight, is_transposed, rearranged
from gm.schema import SCORES, Golden, OutputRecord, Role, Site, tensor_name
from gm.tensors.tree import descend, item_path


def with_values(golden: Golden, outputs: Outputs) -> Golden:
    """Other values under a golden's limits."""
    records, tensors = to_records(as_recorded(outputs, golden))
    limits = {record.path: record.limits for record in golden.record.outputs}
    own = tuple(msgspec.structs.replace(record, limits=limits.get(record.path, {})) for record in records)
    return Golden(msgspec.structs.replace(golden.record, layout=outputs.layout, outputs=own), tensors)


def restricted(outputs: Outputs, golden: Golden, is_kept: Callable[[str, Site], bool]) -> tuple[Outputs, Golden]:
    """Both, with some of their outputs."""
    own = {output.path: output for output in outputs if is_kept(output.path, output.site)}
    kept = tuple(record for record in golden.record.outputs if is_kept(record.path, record.site))
    return replace(outputs, by_path=own), Golden(msgspec.structs.replace(golden.record, outputs=kept), golden.tensors)


def as_recorded(actual: Outputs, golden: Golden) -> Outputs:
    """The outputs with each long list of floats whole or by item, as the golden has it.

    Gradients and buffers get its names. What gm adds to a result is left out if the golden has none of that kind.
    Only a written tensor is then a change. New scores never are.
    """
    recorded = {record.path for record in golden.record.outputs}
    if recorded == actual.by_path.keys():
        by_path = _gradients_as_in(golden, actual.by_path)
        return actual if by_path is actual.by_path else replace(actual, by_path=by_path)
    added: list[Role] = ["odds", "loss"] if golden.record.has_twins else ["odds", "loss", "written"]
    absent = [role for role in added if not golden.record.has(role)]
    kept = (output for output in actual if output.path in recorded or output.site.role not in (*absent, *SCORES))
    by_path = {output.path: output for output in kept}
    for node in descend(actual.layout):
        if node.kind == "numbers" and node.path in by_path and item_path(node.path, 0) in recorded:
            by_path |= {item.path: item for item in _items_in(by_path.pop(node.path))}
    nodes = {node.path: node for node in descend(actual.layout)}
    for path in (node.path for node in descend(golden.record.layout) if node.kind == "numbers"):
        children = nodes[path].children if path in nodes else ()
        if children and all(child.kind == "number" and child.path in by_path for child in children):
            items = [by_path.pop(child.path) for child in children]
            whole = torch.stack([tensors_of(item.fields)[""] for item in items])
            by_path[path] = replace(items[0], path=path, fields={"": whole})
    return replace(actual, by_path=_writes_as_in(golden, _gradients_as_in(golden, by_path)))


def _gradients_as_in(golden: Golden, by_path: dict[str, Output]) -> dict[str, Output]:
    """Those of parameters that were renamed, transposed, fused or split, under the golden's paths."""
    records = {record.path: record for record in golden.record.outputs if record.weight}
    own = {output.path: (output, output.weight) for output in by_path.values() if output.weight}
    for field_name in ("", "projections") if own and records and golden.tensors else ():  # whole, or as sketches
        fields = ((path, tensors_of(output.fields), weight) for path, (output, weight) in own.items())
        now = {path: Gradient(each[field_name], weight) for path, each, weight in fields if field_name in each}
        then = {
            path: Gradient(golden.tensors[tensor_name(path, field_name)], Weight(None, record.weight))
            for path, record in records.items()
            if field_name in record.dtypes
        }
        if now.keys() != then.keys() or any(_is_laid_out_anew(now[path], then[path]) for path in now):
            by_path = _moved(by_path, rearranged(now, then, is_whole=not field_name), field_name, records)
    return by_path


def _is_laid_out_anew(now: Gradient, then: Gradient) -> bool:
    return now.values.shape != then.values.shape or is_transposed(now.weight, then.weight.print_of())


def _writes_as_in(golden: Golden, by_path: dict[str, Output]) -> dict[str, Output]:
    """Those of buffers that were renamed."""
    records = {record.path: record for record in golden.record.outputs if _is_of_a_buffer(record)}
    now = {output.path: tensors_of(output.fields)[""] for output in by_path.values() if _is_of_a_buffer(output)}
    if not now or now.keys() == records.keys() or not golden.tensors:
        return by_path
    pairs = paired(now, {path: golden.tensors[tensor_name(path, "")] for path in records}).items()
    return _moved(by_path, {old: Part((new,), now[new]) for old, new in pairs}, "", records)


def _is_of_a_buffer(output: Output | OutputRecord) -> bool:
    return output.site.role == "written" and not output.path.startswith("input.")


def _moved(
    by_path: dict[str, Output], parts: Mapping[str, Part], field_name: str, records: Mapping[str, OutputRecord]
) -> dict[str, Output]:
    """Each keeps the site that it has now."""
    used = {name for part in parts.values() for name in part.names}
    left = (output for output in by_path.values() if output.path not in used)
    found = {o.path: o for o in (replace(o, path=f"{o.path}'") if o.path in parts else o for o in left)}
    for path, part in parts.items():
        first, weight = by_path[part.names[0]], Weight(None, records[path].weight) if records[path].weight else None
        found[path] = replace(
            first, path=path, fields=first.fields | {field_name: part.values.contiguous()}, weight=weight
        )
    return found


def _items_in(output: Output) -> list[Output]:
    values = enumerate(tensors_of(output.fields)[""])
    return [replace(output, path=item_path(output.path, at), fields={"": value}) for at, value in values]
