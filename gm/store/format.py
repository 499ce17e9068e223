"""A golden as bytes: a safetensors file with one JSON record.

The record is the only metadata key, because safetensors orders several keys differently from save to save. Files are
copied and never mapped, because a mapped tensor changes when its file does.
"""

from __future__ import annotations

import hashlib
import io
from collections.abc import Iterable, Iterator
from typing import IO

import msgspec

from gm.errors import StoreError
from gm.schema import REFERENCE, Golden, Record, require_known_format, tensor_name
from gm.store.consistency import flaw_in
from gm.store.upgrade import as_in_a_file, upgraded, with_weights

Piece = bytes | memoryview

_METADATA_KEY = "gm"
_LENGTH_BYTES = 8  # safetensors starts with the header's length
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


class _Header(msgspec.Struct):
    metadata: dict[str, str] = msgspec.field(name="__metadata__", default_factory=dict)


class _Versioned(msgspec.Struct):
    format: int


def md5_of(data: bytes) -> str:
    return hashlib.md5(data, usedforsecurity=False).hexdigest()


def md5_of_pieces(pieces: Iterable[Piece]) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def hash_of(golden: Golden) -> str:
    """The md5 of a golden's bytes, which are never held whole."""
    return md5_of_pieces(pieces_of(golden))


def encode(golden: Golden) -> bytes:
    buffer = io.BytesIO()
    buffer.writelines(pieces_of(golden))
    return buffer.getvalue()


def pieces_of(golden: Golden) -> Iterator[Piece]:
    """A golden's bytes, of which the first piece is the whole header."""
    from gm.store.layout import body_of, header_of, storable

    tensors = {name: storable(tensor) for name, tensor in golden.tensors.items()}
    header = header_of(tensors, {_METADATA_KEY: msgspec.json.encode(as_in_a_file(golden.record)).decode()})
    if _header_length(header) > _MAX_HEADER_BYTES:
        raise _too_many_parts()
    yield header
    yield from body_of(tensors)


def read_header(file: IO[bytes]) -> bytes:
    """The start of a file, as far as `decode_record` needs it."""
    length = file.read(_LENGTH_BYTES)
    return length + file.read(min(_header_length(length), _MAX_HEADER_BYTES))


def decode_record(data: bytes, source: str) -> Record:
    """Read the record alone, without torch."""
    length = min(_header_length(data), _MAX_HEADER_BYTES)
    try:
        header = msgspec.json.decode(memoryview(data)[_LENGTH_BYTES : _LENGTH_BYTES + length], type=_Header)
        text = header.metadata.get(_METADATA_KEY)
        if text is None:
            raise StoreError(f"{source} is a safetensors file that gm did not write. `gm import` can take it.")
        require_known_format(msgspec.json.decode(text, type=_Versioned).format, source)
        return upgraded(msgspec.json.decode(text, type=Record))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise StoreError(f"{source} is damaged or is not a golden: {error}") from error


def decode(data: bytes, source: str) -> Golden:
    import torch

    from gm.store.layout import AbsentDtype, restored, tensors_from

    record, view, end = decode_record(data, source), memoryview(data), _LENGTH_BYTES + _header_length(data)
    try:
        tensors = tensors_from(view[_LENGTH_BYTES:end], view[end:])
        for prefix, own in (("", record), (REFERENCE, record.reference)):
            for output in own.outputs if own else ():
                for field, dtype in output.dtypes.items():
                    name = prefix + tensor_name(output.path, field)
                    tensors[name] = restored(tensors[name], dtype)
        flaw = flaw_in(golden := Golden(record, tensors))
    except AbsentDtype as error:
        raise StoreError(
            f"{source} holds {error} values, which torch {torch.__version__} lacks. Use a newer torch."
        ) from error
    except (msgspec.DecodeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise StoreError(f"{source} is damaged: its contents cannot be read ({error!r}).") from error
    if flaw:
        raise StoreError(f"{source} is damaged: {flaw}.")
    if "weights" in tensors and record.has("gradient"):
        return Golden(with_weights(record, tensors["weights"].float().tolist()), tensors)
    return golden


def _header_length(data: bytes) -> int:
    return int.from_bytes(data[:_LENGTH_BYTES], "little")


def _too_many_parts() -> StoreError:
    return StoreError(
        f"The names, strings and limits of this result take over {_MAX_HEADER_BYTES / 1e6:g} MB, which is more than a "
        "safetensors header holds. Return long lists as one tensor."
    )
