"""DVC's `.dvc` pointer, with gm's short record as its `meta`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import yaml

from gm.errors import StoreError
from gm.schema import Entry, Meta, require_known_format

DATA_SUFFIX = ".safetensors"
POINTER_SUFFIX = f"{DATA_SUFFIX}.dvc"
_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_CONFLICT = re.compile(rb"\n(<{7}|>{7}) ")
_MD5 = re.compile(r"[0-9a-f]{32}")
_OTHER_BREAKS = re.compile("[\x85\u2028\u2029]")  # YAML folds these like line ends, unless they are escaped
_ONE_LINE = 1_000_000  # a width at which nothing is folded, so that a diff shows a changed value whole
MAX_POINTER_BYTES = 1_000_000  # a pointer takes about 1 kB, and only a long reason adds to that
_MAX_NESTING = 32  # gm's own go 4 deep
_USUAL_BYTES = 4_096  # more than most pointers have
_WORDS = {"true": True, "false": False, "null": None, "": None}


class _Out(msgspec.Struct):
    md5: str
    size: int


class _Pointer(msgspec.Struct):
    outs: tuple[_Out]
    meta: Meta


class _Dumper(yaml.SafeDumper):
    """Also quotes text such as `12e45`, which the YAML 1.2 parser in DVC would read as a number."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^\d+(e\d+)?$"), list("0123456789"))


def dump_pointer(entry: Entry) -> bytes:
    out = {"md5": entry.meta.md5, "size": entry.size, "hash": "md5", "path": entry.name + DATA_SUFFIX}
    text = msgspec.json.encode(entry.meta)
    document = {"outs": [out], "meta": msgspec.json.decode(text)}
    readable = not _OTHER_BREAKS.search(text.decode())
    data = yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=readable, width=_ONE_LINE).encode()
    if len(data) > MAX_POINTER_BYTES // 2:  # room for other line ends, and for DVC's way of folding
        raise StoreError(f"The reason for {entry.meta.case} is too long for a pointer. Keep it under 100 kB.")
    return data


def read_pointer(path: Path) -> bytes:
    """No more than it takes to refuse one that is too large."""
    with path.open("rb") as file:
        data = file.read(_USUAL_BYTES)
        return data if len(data) < _USUAL_BYTES else data + file.read(MAX_POINTER_BYTES)


def parse_pointer(data: bytes, name: str, source: str) -> Entry:
    """`name` is the file's stem, and `source` names the file in errors."""
    if _CONFLICT.search(b"\n" + data):
        raise StoreError(
            f"{source} has merge conflict markers: both branches recorded this golden. Keep one side "
            f"(`git checkout --ours {source}`, or `--theirs`), then run `gm regenerate` on the merged code."
        )
    try:
        document = _load(data)
        require_known_format(_format_of(document), source)
        pointer = msgspec.convert(document, _Pointer)
    except (yaml.YAMLError, ValueError) as error:
        problem = " ".join(str(error).split())
        raise StoreError(f"{source} is not a pointer that gm wrote ({problem}). Restore it from git.") from error
    if pointer.outs[0].md5 != pointer.meta.md5 or not _MD5.fullmatch(pointer.meta.md5):
        raise StoreError(
            f"{source} points to other bytes than gm accepted, as after a `dvc add` of a replaced file. "
            "Restore the pointer from git, then record the new result with `gm regenerate`."
        )
    return Entry(name, pointer.outs[0].size, pointer.meta)


def _load(data: bytes) -> Any:
    if len(data) > MAX_POINTER_BYTES:
        raise ValueError(f"it is over {MAX_POINTER_BYTES / 1e6:g} MB")
    documents = _values_up_to_the_end(iter(_Loader(data).get_event, None), 0)
    if len(documents) != 1:
        raise ValueError("it is not one YAML document")
    return documents[0]


def _values_up_to_the_end(events: Iterator[yaml.Event], depth: int) -> list[Any]:
    """In place of `yaml.load`, which takes three times as long and lets a few aliases stand for gigabytes."""
    values: list[Any] = []
    for event in events:
        if isinstance(event, yaml.ScalarEvent):
            text = event.value
            is_number = text.isdigit() and text.isascii()
            values.append(text if event.style else int(text) if is_number else _WORDS.get(text, text))
        elif isinstance(event, yaml.CollectionEndEvent):
            break
        elif isinstance(event, yaml.AliasEvent) or depth > _MAX_NESTING:
            raise ValueError(f"it has an alias, or nests more than {_MAX_NESTING} deep")
        elif isinstance(event, yaml.SequenceStartEvent):
            values.append(_values_up_to_the_end(events, depth + 1))
        elif isinstance(event, yaml.MappingStartEvent):
            inner = _values_up_to_the_end(events, depth + 1)
            values.append(dict(zip(map(str, inner[::2]), inner[1::2], strict=True)))
    return values


def _format_of(document: Any) -> object:
    meta = document.get("meta") if isinstance(document, dict) else None
    return meta.get("format") if isinstance(meta, dict) else None
