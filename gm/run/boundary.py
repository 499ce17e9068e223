"""The tensors that stand for what enters or leaves a module."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gm.tensors.tree import tensors_in

_DEPTH = 4  # of the containers that are looked into: a list of detections in a keyword argument needs all four
_MAX_TENSORS = 8  # of one output: a feature pyramid has five


def tensors_at(value: Any, is_wanted: Callable[[Tensor], bool], *, leaving: bool) -> list[Tensor]:
    """Of a module's inputs only the first counts: the others are mostly masks."""
    return list(itertools.islice(filter(is_wanted, tensors_in(value, _DEPTH)), _MAX_TENSORS if leaving else 1))
