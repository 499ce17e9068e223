"""A model that is run on pieces of its inputs: some rows of the batch, and some of their tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Program = Callable[..., Any]


@dataclass(frozen=True)
class Piece:
    batch: int  # the sizes of the whole
    length: int
    rows: Sequence[int]
    tokens: Sequence[int]

    def cut(self, tensor: Tensor, *, has_tokens: bool = True) -> Tensor:
        """Of an input whose axes start with the batch."""
        rows = tensor[list(self.rows)]
        return rows[:, list(self.tokens)] if has_tokens else rows

    def part_of(self, whole: Tensor, shape: Sequence[int]) -> Tensor | None:
        """What a tensor of this shape stands for in one of the whole pass. None if the shapes do not tell."""
        rows, tokens = list(self.rows), list(self.tokens)
        is_row = len(rows) == 1 and 0 < len(tokens) < self.length and (tokens[0] == 0 or tokens[-1] == self.length - 1)
        is_flat = self.batch > 1 and whole.ndim == len(shape) > 0 and self.length > 1
        if is_flat and (len(whole), shape[0]) == (self.batch * self.length, len(rows) * len(tokens)):
            whole = self.cut(whole.unflatten(0, (self.batch, self.length))).flatten(0, 1)
            rows = []
        if whole.ndim != len(shape):
            return None
        for axis, (extent, own) in enumerate(zip(whole.shape, shape, strict=True)):
            if extent == own:
                continue
            if rows and (extent, own) == (self.batch, len(rows)):
                chosen, rows = rows, []
            elif (extent, own) == (self.length, len(tokens)):
                chosen = tokens
            elif is_row and own < extent and (not rows or self.batch == 1):  # as after a stride, or with new tokens
                chosen = list(range(own) if tokens[0] == 0 else range(extent - own, extent))
            else:
                return None
            whole = whole.index_select(axis, torch.tensor(chosen, device=whole.device))
        return whole


class Cursor:
    """Which piece is running, for whoever follows the pass."""

    piece: Piece | None = None

    def through(self, pieces: Sequence[Piece]) -> Iterator[Piece]:
        try:
            for self.piece in pieces:
                yield self.piece
        finally:
            self.piece = None


@dataclass(frozen=True)
class Split:
    """Two programs for the model's inputs that should agree."""

    in_pieces: Program
    whole: Program
    cursor: Cursor
    words: str  # that complete "The model gives other results"
    variation: str | None = None  # of a split that is left out if the model refuses it
    caveats: Sequence[str] = field(default_factory=tuple)


Splits = Callable[[Program, object], Iterator[Split]]  # of a model and its inputs
