"""Long lists of floats, which are one output now, against goldens of format 1, which hold an output for each item."""

from __future__ import annotations

import dataclasses

import torch

from gm.compare.comparators.base import tensors_of
from gm.compare.outputs import Output, Outputs
from gm.schema import Golden
from gm.tensors.tree import descend, item_path


def as_recorded(actual: Outputs, golden: Golden) -> Outputs:
    """The outputs with each such list taken apart, or put together, as the golden has it."""
    recorded = {record.path for record in golden.record.outputs}
    if recorded == actual.by_path.keys():
        return actual
    by_path = dict(actual.by_path)
    for node in descend(actual.layout):
        if node.kind == "numbers" and node.path in by_path and item_path(node.path, 0) in recorded:
            by_path |= {item.path: item for item in _items(by_path.pop(node.path))}
    nodes = {node.path: node for node in descend(actual.layout)}
    for path in (node.path for node in descend(golden.record.layout) if node.kind == "numbers"):
        children = nodes[path].children if path in nodes else ()
        if children and all(child.kind == "number" and child.path in by_path for child in children):
            items = [by_path.pop(child.path) for child in children]
            whole = torch.stack([tensors_of(item.fields)[""] for item in items])
            by_path[path] = dataclasses.replace(items[0], path=path, fields={"": whole})
    return dataclasses.replace(actual, by_path=by_path)


def _items(output: Output) -> list[Output]:
    values = enumerate(tensors_of(output.fields)[""])
    return [dataclasses.replace(output, path=item_path(output.path, at), fields={"": value}) for at, value in values]
