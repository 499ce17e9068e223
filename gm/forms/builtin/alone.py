"""The form `alone`: each row of the batch by itself, without its padding."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gm.cases.forms import Form
from gm.errors import UsageError
from gm.forms.engine import Engine
from gm.forms.pieces import Cursor, Piece, Program, Split
from gm.names import output_name
from gm.run.blame import theirs
from gm.run.compiler import eagerly
from gm.run.inputs import Inputs
from gm.run.model_parts import ModelParts
from gm.run.state import Attributes
from gm.tensors.tree import Tree, flatten, rebuild

_MASK = "attention_mask"
_NO_BATCH = (
    "The form `alone` needs inputs whose first axis is a batch, with two rows or with padding that an "
    "`attention_mask` marks."
)
_NO_ROWS = "The form `alone` found no result with a part for each row. Return one whose axes include the batch."


def splits(model: Program, given: object) -> Iterator[Split]:
    inputs, cursor = Inputs.of(given), Cursor()
    pieces, others = _pieces(model, inputs), _of_a_decoder(model, inputs)

    def call(own: Inputs, piece: Piece | None) -> Tree:
        def cut(path: str, tensor: Tensor) -> Tensor:
            if piece is None or tensor.shape[:1] != (piece.batch,):
                return tensor.clone()
            return piece.cut(tensor, has_tokens=tensor.shape[1:2] == (piece.length,) and path not in others)

        part = own.map(cut)
        return flatten(theirs(model, *part.args, **part.kwargs))

    attributes = Attributes(ModelParts.of(model))
    with torch.no_grad(), eagerly():
        batch, rows = call(inputs, None), [call(inputs, piece) for piece in pieces]
    attributes.restore()
    whole, parts, layouts = _tensors(batch), [_tensors(row) for row in rows], [row.layout for row in rows]
    kept = [path for path in whole if all(_fits(path, whole, *each) for each in zip(parts, pieces, strict=True))]
    shapes = [{path: part[path].shape for path in kept} for part in parts]
    if not kept:
        raise UsageError(_NO_ROWS)

    def in_pieces(*args: Any, **kwargs: Any) -> list[Any]:
        trees = [call(Inputs(args, kwargs), piece) for piece in cursor.through(pieces)]
        return [rebuild(tree.layout, {path: tree.leaves[path] for path in kept}.get) for tree in trees]

    def at_once(*args: Any, **kwargs: Any) -> list[Any]:
        """In the nesting of each row alone, whose lists may be shorter than the batch's."""
        tensors = _tensors(call(Inputs(args, kwargs), None))
        cut = (
            {path: piece.part_of(tensors[path], shape) for path, shape in own.items()}
            for piece, own in zip(pieces, shapes, strict=True)
        )
        return [rebuild(layout, row.get) for layout, row in zip(layouts, cut, strict=True)]

    left_out = ", ".join(
        output_name(path) for path, leaf in batch.leaves.items() if path not in kept and _holds_something(leaf)
    )
    caveats = [f"The form `alone` left out what has no part for each row: {left_out}."] * bool(left_out)
    yield Split(in_pieces, at_once, cursor, "for a row alone than in its batch", caveats=caveats)


def _pieces(model: Program, inputs: Inputs) -> list[Piece]:
    tensors = inputs.tensors()
    mask = next((each for path, each in tensors.items() if _name_of(model, path) == _MASK), None)
    if mask is not None and mask.ndim == 2:
        rows = [row.nonzero()[:, 0].tolist() for row in mask]
        pieces = [Piece(len(mask), mask.shape[1], [at], tokens) for at, tokens in enumerate(rows) if tokens]
    else:
        batch = next((len(each) for each in tensors.values() if each.ndim), 0)
        pieces = [Piece(batch, -1, [at], []) for at in range(batch)]
    if not any(piece.batch > 1 or len(piece.tokens) < piece.length for piece in pieces):
        raise UsageError(_NO_BATCH)
    return pieces


def _of_a_decoder(model: Program, inputs: Inputs) -> set[str]:
    """The inputs that the mask is not for, however long they are."""
    names = {path: _name_of(model, path) for path in inputs.tensors()}
    modules = ModelParts.of(model).modules().values()
    has_two = any(getattr(getattr(each, "config", None), "is_encoder_decoder", False) for each in modules)
    return {path for path, name in names.items() if name.startswith("decoder_") or (has_two and name == "labels")}


def _name_of(model: Program, path: str) -> str:
    if path.isdecimal():
        with contextlib.suppress(ValueError, IndexError):  # no signature, as in C code, or one with `*args`
            return list(inspect.signature(getattr(model, "forward", model)).parameters)[int(path)]
    return path.rpartition(".")[2]


def _holds_something(leaf: Tensor | str) -> bool:
    return isinstance(leaf, Tensor) or leaf != "null"


def _tensors(tree: Tree) -> dict[str, Tensor]:
    return {path: leaf for path, leaf in tree.leaves.items() if isinstance(leaf, Tensor)}


def _fits(path: str, whole: dict[str, Tensor], part: dict[str, Tensor], piece: Piece) -> bool:
    """A result of the same shape, such as a mean loss, is of the whole batch."""
    if path not in part or piece.part_of(whole[path], part[path].shape) is None:
        return False
    return whole[path].shape != part[path].shape or (piece.batch == 1 and whole[path].ndim > 0)


ENGINE = Engine(Form("alone", lambda model, _: model), has_steps=False, has_draws=False, splits=splits)
