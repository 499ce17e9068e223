"""The lines in which a pointer gives a golden's outputs: for a reviewer, and for finding a golden without its bytes."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torch import Tensor

from gm.schema import Golden, OutputRecord, tensor_name
from gm.tensors.kinds import is_inexact, widened

_OUTPUTS_SHOWN = 6
_BLOCK = 1 << 20  # elements that are widened at once, so that a large output is not copied whole
_SHAPE_AND_SIZE = re.compile(r"\w(\[[\d, ]*\])(?:, mean size (\d+(?:\.\d+)?(?:e[+-]\d+)?))?")

Gist = tuple[str, float]  # a tensor's shape, and its mean size or 0


def describe_outputs(golden: Golden) -> tuple[str, ...]:
    outputs = golden.record.outputs
    more = [f"and {len(outputs) - _OUTPUTS_SHOWN} more"] if len(outputs) > _OUTPUTS_SHOWN else []
    return (*(_describe(golden, output) for output in outputs[:_OUTPUTS_SHOWN]), *more)


def gists_in(lines: Sequence[str]) -> list[Gist]:
    return [(found[1], float(found[2] or 0)) for line in lines if (found := _SHAPE_AND_SIZE.search(line))]


def gist_of(tensor: Tensor) -> Gist:
    """As a pointer would give it."""
    return str(list(tensor.shape)), float(f"{_mean_size(tensor):.4g}") if is_inexact(tensor) and tensor.numel() else 0.0


def first_word(line_or_path: str) -> str:
    """The same for an output's line and for its path."""
    return line_or_path.partition(" ")[0]


def _describe(golden: Golden, output: OutputRecord) -> str:
    limit = output.limits[golden.record.key.precision]
    field = min(output.dtypes, key=lambda name: name not in limit.bounds, default=None)
    if field is None:
        return f"{output.path} is {next(iter(output.constants.values()), '')[:60]}"
    tensor = golden.tensors[tensor_name(output.path, field)]
    kind = "" if output.comparator.kind == "elementwise" else output.comparator.kind
    parts = [" ".join(filter(None, [output.path, kind, field, f"{output.dtypes[field]}{list(tensor.shape)}"]))]
    if is_inexact(tensor) and tensor.numel():
        parts.append(f"mean size {_mean_size(tensor):.4g}")
    if output.tolerance is not None:
        parts.append(f"your rtol {output.tolerance.rtol:g} and atol {output.tolerance.atol:g}")
    elif bound := limit.bounds.get(field):
        parts.append(f"{limit.source} limit {bound.atol:.2g}")
    return ", ".join(parts)


def _mean_size(tensor: Tensor) -> float:
    blocks = tensor.reshape(-1).split(_BLOCK)
    means = (float(widened(block).abs().nan_to_num(0.0, 0.0).mean()) for block in blocks)
    return sum(mean * (len(block) / tensor.numel()) for mean, block in zip(means, blocks, strict=True))
