"""The parameters that `FullyShardedDataParallel` has flattened into one, of which each rank holds a piece."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gm.run.dispatch import unobserved
from gm.run.gathering import PIECE, Piece


class FlatShards:
    def __init__(self) -> None:
        self._pieces: dict[tuple[nn.Module, str], Tensor] = {}

    def by_owner(self, modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, str, Tensor]]:
        """Each piece with its module and its name there. It is always the same tensor, and has the current gradient."""
        for handle in filter(None, (vars(module).get("_handle") for module in modules if is_flattening(module))):
            flat = handle.flat_param
            shard = getattr(flat, "_local_shard", flat)
            gradient = flat.grad if flat.grad is not None and _is_like(flat.grad, shard) else None
            for (name, module, _), shape, info in zip(
                flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True
            ):
                group = handle.process_group if handle.uses_sharded_strategy else None
                place = Piece(shape, info.intra_param_start_idx or 0, group)
                if (module, name) not in self._pieces:
                    self._pieces[module, name] = _piece_of(shard, info, place).requires_grad_(flat.requires_grad)
                piece = self._pieces[module, name]
                piece.grad = None if gradient is None else _piece_of(gradient, info, place)
                yield module, name, piece
            for name, module, _, first, owner, _ in flat._shared_param_infos:
                yield module, name, self._pieces[owner, first]


def is_flattening(module: nn.Module) -> bool:
    return "_fsdp_wrapped_module" in module._modules


def _is_like(gradient: Tensor, shard: Tensor) -> bool:
    """Under `no_sync` it is not sharded yet."""
    return (gradient.shape, gradient.dtype, gradient.device) == (shard.shape, shard.dtype, shard.device)


def _piece_of(shard: Tensor, info: Any, place: Piece) -> Tensor:
    with unobserved(), torch.inference_mode(False):
        piece = shard.data.narrow(0, info.offset_in_shard or 0, info.numel_in_shard or 0).data
    setattr(piece, PIECE, place)
    return piece
