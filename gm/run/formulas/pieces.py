"""How much is widened at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

Widen = Callable[[Any], Any]
_PIECE = {"cpu": 1 << 20}  # elements of a weight or of attention scores: 8 MB in float64,
_GPU_PIECE = 1 << 25  # and 256 MB where each launch has to be waited for


def piece_of(tensor: Tensor) -> int:
    return _PIECE.get(tensor.device.type, _GPU_PIECE)
