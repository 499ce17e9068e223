"""Whole tensors from those that `torch.distributed` spreads over ranks."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gm.tensors.tree import mapped

PIECE = "_gm_piece"  # the attribute in which a piece has its place


@dataclass(frozen=True)
class Piece:
    """Where a rank's part lies in a flattened tensor."""

    shape: torch.Size
    start: int
    group: Any  # of the ranks that hold the others, if any do

    def whole(self, values: Tensor) -> Tensor:
        whole = values.new_zeros(self.shape.numel(), dtype=torch.float64)
        whole[self.start : self.start + len(values)] = values
        if self.group is not None:
            torch.distributed.all_reduce(whole, group=self.group)
        return whole.view(self.shape)


def gathered(value: Any) -> Any:
    """The value with each DTensor whole. That is a collective, so every rank has to ask for it."""
    return mapped(_whole, value) if "torch.distributed._functional_collectives" in sys.modules else value


def is_sharded(leaf: object) -> bool:
    """Known by name, as its module moved between releases of torch."""
    return type(leaf) is not Tensor and any(kind.__name__ == "DTensor" for kind in type(leaf).__mro__)


def is_flattened(tensor: Tensor) -> bool:
    """What `FullyShardedDataParallel` makes of parameters. Their values and shapes come and go."""
    return getattr(tensor, "_fsdp_flattened", False) or getattr(tensor, "_is_flat_param", False)


def shard_of(tensor: Any) -> Tensor:
    """This rank's part of it."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def with_shard(tensor: Any, shard: Tensor) -> Tensor:
    """A DTensor like this one, with other values."""
    return type(tensor).from_local(
        shard.detach(), tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
    )


def _whole(leaf: Any) -> Any:
    if is_sharded(leaf):
        leaf = leaf.full_tensor()
    if type(leaf).__name__ == "AsyncCollectiveTensor":
        return leaf.clone() if leaf.requires_grad else leaf.wait()  # `wait` would leave autograd's graph
    return leaf
