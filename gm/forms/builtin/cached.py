"""The form `cached`: a causal model of transformers with its cache, token by token and in chunks."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from gm.cases.forms import Form
from gm.errors import UsageError
from gm.forms.engine import Engine
from gm.forms.pieces import Cursor, Piece, Program, Split
from gm.run.blame import theirs
from gm.run.model_parts import ModelParts

_CACHES = ("cache", "past_key_values", "cache_params", "state")  # by model, and by release of transformers
_BY_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")
_LEFT_OUT = ("labels", "logits_to_keep", "num_logits_to_keep")  # with these, a result has no part for each token
_PREFILL, _SINGLES, _CHUNKS = 2, 32, 3  # tokens at least, and further calls at most, since each call takes a while

Call = Callable[..., Any]
Ends = Callable[[int, int], list[int]]  # where each call ends, from the least first end and the length


def splits(model: Program, _: object) -> Iterator[Split]:
    modules = ModelParts.of(model).modules().values()
    causal = next((each for each in modules if hasattr(each, "config") and _cache_of(each)), None)
    if causal is None or getattr(causal.config, "is_encoder_decoder", False):
        raise UsageError(
            "The form `cached` needs a causal model of transformers, whose `forward` takes a cache. "
            "Check a cache of your own with gm.assert_same."
        )
    for ends, variation in ((_token_by_token, None), (_in_chunks, "a cache that takes several tokens at a time")):
        cursor = Cursor()
        in_pieces, whole = (
            _with_call(model, causal, each) for each in (functools.partial(_cached, cursor, ends), _whole)
        )
        yield Split(in_pieces, whole, cursor, "with its cache than without", variation)


def _token_by_token(least: int, length: int) -> list[int]:
    return list(range(max(least, length - _SINGLES), length + 1))


def _in_chunks(least: int, length: int) -> list[int]:
    step = max(2, -(-(length - least) // _CHUNKS))
    return [*range(least, length, step), length]


def _with_call(model: Program, causal: nn.Module, way: Callable[[nn.Module, Call, dict[str, Any]], Any]) -> Program:
    """The case's own code around the causal model stays as it is."""
    kind, names = type(causal), list(inspect.signature(causal.forward).parameters)

    def program(*args: Any, **kwargs: Any) -> Any:
        plain, calls = kind.__call__, list[None]()

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if module is not causal:
                return theirs(plain, module, *args, **kwargs)
            calls.append(None)
            given = dict(zip(names, args, strict=False)) | kwargs | {"return_dict": True}
            given = {name: each for name, each in given.items() if name not in _LEFT_OUT and each is not None}
            return way(module, functools.partial(theirs, plain, module), given)

        with mock.patch.object(kind, "__call__", call):
            value = theirs(model, *args, **kwargs)
        if not calls:
            raise UsageError(f"The case does not call its {kind.__name__}, so the form `cached` has nothing to do.")
        return value

    return program


def _whole(module: nn.Module, call: Call, given: dict[str, Any]) -> Any:
    shape = _shape_of(module, given)
    return _joined([call(**given | {"use_cache": False})], [shape], given.get("attention_mask"))


def _cached(cursor: Cursor, ends: Ends, module: nn.Module, call: Call, given: dict[str, Any]) -> Any:
    """The first call takes the padding on the left, as that of `generate` does."""
    (batch, length), mask, name = _shape_of(module, given), given.get("attention_mask"), _cache_of(module)
    least = max(_PREFILL, 0 if mask is None else int(mask.ne(0).long().argmax(1).max()) + 1)
    if least >= length:
        raise UsageError(f"The form `cached` needs more than {least} tokens in each row, and the inputs have {length}.")
    spans = itertools.pairwise([0, *ends(least, length)])
    pieces = [Piece(batch, length, range(batch), range(*span)) for span in spans]
    takes_positions, outputs, cache = "cache_position" in inspect.signature(module.forward).parameters, [], None
    for piece in cursor.through(pieces):
        start, end = piece.tokens[0], piece.tokens[-1] + 1
        own = {key: _between(key, each, start, end) for key, each in given.items()} | {"use_cache": True}
        if takes_positions:
            own["cache_position"] = torch.arange(start, end, device=next(module.parameters()).device)
        outputs.append(call(**own | ({} if cache is None else {str(name): cache})))
        if (cache := outputs[-1].get(name)) is None:
            raise UsageError(f"{type(module).__name__} returns no `{name}`, so the form `cached` cannot go on with it.")
    return _joined(outputs, [(batch, len(piece.tokens)) for piece in pieces], mask)


def _between(key: str, value: Any, start: int, end: int) -> Any:
    if key == "attention_mask":
        return value[:, :end]
    if key == "position_ids":
        return value[..., start:end]
    return value[:, start:end] if key in _BY_TOKEN else value


def _joined(outputs: list[Any], shapes: list[tuple[int, ...]], mask: Tensor | None) -> Any:
    """What has a part for each token, with zeros at the padding."""

    def join(values: list[Any]) -> Any:
        if isinstance(values[0], tuple):
            joined = tuple(join(list(each)) for each in zip(*values, strict=True))
            return None if any(each is None for each in joined) else joined
        if not all(
            isinstance(each, Tensor) and each.shape[:2] == shape for each, shape in zip(values, shapes, strict=True)
        ):
            return None
        whole = torch.cat(values, 1)
        return whole if mask is None else whole.masked_fill((mask == 0).view(*mask.shape, *[1] * (whole.ndim - 2)), 0)

    names = (name for name in outputs[0] if name not in (*_CACHES, "attentions"))
    return type(outputs[0])(**{name: join([each[name] for each in outputs]) for name in names})


def _shape_of(module: nn.Module, given: Mapping[str, Any]) -> tuple[int, int]:
    tokens, mask = given.get("input_ids", given.get("inputs_embeds")), given.get("attention_mask")
    if tokens is None or given.keys() & _CACHES or (mask is not None and mask.shape != tokens.shape[:2]):
        raise UsageError(
            "The form `cached` needs a plain call with `input_ids`, no cache, and no mask but one for padding. Let the "
            "case call the model once, and not its `generate`."
        )
    return tokens.shape[0], tokens.shape[1]


def _cache_of(module: nn.Module) -> str | None:
    names = inspect.signature(module.forward).parameters
    return next((name for name in _CACHES if name in names), None)


ENGINE = Engine(Form("cached", lambda model, _: model), has_steps=False, has_draws=False, splits=splits)
