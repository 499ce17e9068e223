"""Whole tensors from those that `torch.distributed` spreads over ranks."""

from __future__ import annotations

import sys
from typing import Any

from gm.tensors.tree import mapped


def gathered(value: Any) -> Any:
    """The value with each DTensor whole. That is a collective, so every rank has to ask for it."""
    return mapped(_whole, value) if "torch.distributed._functional_collectives" in sys.modules else value


def _whole(leaf: Any) -> Any:
    """Known by name, as their modules moved between releases of torch."""
    if any(kind.__name__ == "DTensor" for kind in type(leaf).__mro__):
        leaf = leaf.full_tensor()
    if type(leaf).__name__ == "AsyncCollectiveTensor":
        return leaf.clone() if leaf.requires_grad else leaf.wait()  # `wait` would leave autograd's graph
    return leaf
