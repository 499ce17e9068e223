"""The levels of an image before they were rounded to 8 bits, which would hide a small change from the reference.

They are among the tensors that a pass hands to NumPy or casts to bytes, and are known by being within a level of it.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gm.compare.comparators.base import tensors_of
from gm.compare.comparators.pixels import UNROUNDED, Pixels
from gm.compare.outputs import Output, Outputs
from gm.run.operators import Call, Operator
from gm.run.stream import Interceptor, Proceed
from gm.tensors.kinds import is_dense

_KEPT = 256  # tensors: the frames of a video, each converted on its own
_SCALES = ((255.0, 0.0), (1.0, 0.0), (127.5, 127.5))  # to levels, from [0, 1], from levels and from [-1, 1]
_NEAR = 1.25  # levels: one for rounding down, and the rest for a replayed rounding
_LEAST_CONTRAST = 8  # levels: many tensors would be near a flatter image


class Unrounded(Interceptor):
    def __init__(self) -> None:
        self._seen: collections.deque[Tensor] = collections.deque(maxlen=_KEPT)

    def escape(self, tensor: Tensor, module: str | None, *, is_copy: bool) -> Tensor:
        self._keep(self.values.of(tensor))
        return tensor

    def wants(self, operator: Operator) -> bool:
        return operator.name in ("round", "_to_copy")

    def operator(self, call: Call, proceed: Proceed) -> Any:
        if call.operator.name == "round" and not call.operator.is_backward:
            self._keep(call.args[0].clone() if call.operator.writes else call.args[0])
        elif call.operator.name == "_to_copy" and call.argument("dtype") == torch.uint8:
            self._keep(call.args[0])
        return proceed(call)

    def added_to(self, outputs: Outputs) -> Outputs:
        """After the pass."""
        return dataclasses.replace(outputs, by_path={output.path: self._completed(output) for output in outputs})

    def _keep(self, tensor: Tensor) -> None:
        if tensor.dtype == torch.float64 and is_dense(tensor) and tensor.ndim > 1:
            self._seen.append(tensor)

    def _completed(self, output: Output) -> Output:
        if not isinstance(output.comparator, Pixels):
            return output
        pixels = tensors_of(output.fields)[""].double()
        if not pixels.numel() or pixels.max() - pixels.min() < _LEAST_CONTRAST:
            return output
        for frame in (frame for tensor in reversed(self._seen) for frame in _frames(tensor.detach(), pixels.shape)):
            if (levels := _as_levels(frame.cpu(), pixels)) is not None:
                return dataclasses.replace(output, fields=output.fields | {UNROUNDED: levels})
        return output


def _frames(tensor: Tensor, shape: torch.Size) -> Iterator[Tensor]:
    """The images of a batch, with the bands last or first."""
    if tensor.numel() % shape.numel():
        return
    arrangements = [tensor, tensor.squeeze(-1), *([tensor.movedim(-3, -1)] if tensor.ndim > 2 else [])]
    for each in (each for each in arrangements if each.shape[-len(shape) :] == shape):
        yield from each.reshape(-1, *shape)


def _as_levels(frame: Tensor, pixels: Tensor) -> Tensor | None:
    """Centred on the pixels and clamped, so that neither the way of rounding nor the place of the clamp matters."""
    inner = (pixels > 0) & (pixels < 255)
    for scale, shift in _SCALES:
        levels = frame * scale + shift
        off = (levels.clamp(0, 255) - pixels)[inner]
        if bool(((levels.clamp(0, 255) - pixels).abs() <= _NEAR).all()) and bool(off.any()):
            return (levels - (2 * off.mean()).round() / 2).clamp(0.5, 254.5).contiguous()
    return None
