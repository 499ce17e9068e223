"""A golden as bytes: a safetensors file with one JSON record.

The record is the only metadata key, because safetensors orders several keys differently from save to save. Files are
read whole and never mapped, because a mapped tensor changes when its file does.
"""

from __future__ import annotations

import hashlib

import msgspec

from gm.errors import StoreError
from gm.schema import REFERENCE, Golden, Record, require_known_format, tensor_name
from gm.store.consistency import flaw_in

_METADATA_KEY = "gm"
_LENGTH_BYTES = 8  # safetensors starts with the header's length
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


class _Header(msgspec.Struct):
    metadata: dict[str, str] = msgspec.field(name="__metadata__", default_factory=dict)


class _Versioned(msgspec.Struct):
    format: int


def md5_of(data: bytes) -> str:
    return hashlib.md5(data, usedforsecurity=False).hexdigest()


def encode(golden: Golden) -> bytes:
    import safetensors.torch
    import torch

    tensors = {}
    for name, tensor in golden.tensors.items():
        # safetensors saves a conjugate or negative view with the wrong sign, and refuses shared memory.
        plain = tensor.resolve_conj().resolve_neg()
        real = torch.view_as_real(plain) if plain.is_complex() else plain
        tensors[name] = real.clone(memory_format=torch.contiguous_format)
    try:
        data = safetensors.torch.save(tensors, {_METADATA_KEY: msgspec.json.encode(golden.record).decode()})
    except safetensors.SafetensorError as error:  # newer releases refuse what they could not read back
        raise _too_many_parts() from error
    if _header_length(data) > _MAX_HEADER_BYTES:
        raise _too_many_parts()
    return data


def decode_record(data: bytes, source: str) -> Record:
    """Read the record alone, without torch."""
    length = min(_header_length(data), _MAX_HEADER_BYTES)
    try:
        header = msgspec.json.decode(memoryview(data)[_LENGTH_BYTES : _LENGTH_BYTES + length], type=_Header)
        text = header.metadata.get(_METADATA_KEY)
        if text is None:
            raise StoreError(f"{source} is a safetensors file that gm did not write. `gm import` can take it.")
        require_known_format(msgspec.json.decode(text, type=_Versioned).format, source)
        return msgspec.json.decode(text, type=Record)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise StoreError(f"{source} is damaged or is not a golden: {error}") from error


def decode(data: bytes, source: str) -> Golden:
    import safetensors.torch
    import torch

    record = decode_record(data, source)
    try:
        tensors = safetensors.torch.load(data)
        for prefix, own in (("", record), (REFERENCE, record.reference)):
            for output in own.outputs if own else ():
                for field in (field for field, dtype in output.dtypes.items() if "complex" in dtype):
                    name = prefix + tensor_name(output.path, field)
                    tensors[name] = torch.view_as_complex(tensors[name])
        flaw = flaw_in(golden := Golden(record, tensors))
    except (safetensors.SafetensorError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise StoreError(f"{source} is damaged: its contents cannot be read ({error!r}).") from error
    if flaw:
        raise StoreError(f"{source} is damaged: {flaw}.")
    return golden


def _header_length(data: bytes) -> int:
    return int.from_bytes(data[:_LENGTH_BYTES], "little")


def _too_many_parts() -> StoreError:
    return StoreError(
        f"The names, strings and limits of this result take over {_MAX_HEADER_BYTES / 1e6:g} MB, which is more than a "
        "safetensors header holds. Return long lists as one tensor."
    )
