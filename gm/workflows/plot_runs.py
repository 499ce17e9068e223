"""The curve of a failed run of steps."""

from __future__ import annotations

import math
from collections import defaultdict

from gm.compare.comparators.base import tensors_of
from gm.compare.outputs import Output
from gm.tensors.kinds import comparable
from gm.workflows.plots import Curve


def curve_of(actual: dict[str, Output], expected: dict[str, Output]) -> Curve | None:
    """Of the loss, or else of the first number that the steps yield, or else of a tensor's RMS."""
    before, now = _series(expected), _series(actual)
    names = sorted(before, key=lambda name: (name[1], "loss" not in name[0].lower()))
    if not names:
        return None
    path, is_rms = names[0]
    label = f"RMS of {path or 'output'}" if is_rms else path or "output"
    return Curve(label, before[names[0]], now.get(names[0], {}))


def _series(outputs: dict[str, Output]) -> dict[tuple[str, bool], dict[int, float]]:
    """By path within a step, and by whether the values are RMS."""
    found: dict[tuple[str, bool], dict[int, float]] = defaultdict(dict)
    for output in outputs.values():
        step, tensor = output.site.step, tensors_of(output.fields).get("")
        if step is not None and tensor is not None and tensor.numel() and not tensor.is_complex():
            values, is_rms = comparable(tensor).double(), tensor.numel() > 1
            value = float(values.square().mean().sqrt() if is_rms else values.sum())
            if math.isfinite(value):
                found[output.site.name, is_rms][step] = value
    return found
