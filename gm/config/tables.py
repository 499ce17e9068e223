"""Tables of pyproject.toml as typed values, with errors that name the setting."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gm.errors import UsageError
from gm.names import suggestion

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_Table = TypeVar("_Table", bound=msgspec.Struct)


class Typed(float):
    """A number that remembers its spelling, so that `torch = 2.10` is not taken for 2.1."""

    def __init__(self, text: str) -> None:
        self.text = text


def read_toml(path: Path) -> dict[str, Any]:
    """Raises `OSError`, or `ValueError` if it is not UTF-8 TOML."""
    return tomllib.loads(path.read_text(encoding="utf-8-sig"), parse_float=Typed)


def convert(table: Any, kind: type[_Table], title: str) -> _Table:
    known = [field.encode_name for field in msgspec.structs.fields(kind)]
    for name in table if isinstance(table, dict) else ():
        if name not in known:
            hint = suggestion(name, known) or f" It takes {', '.join(known)}."
            raise UsageError(f"{title} in pyproject.toml has no setting {name!r}.{hint}")
    try:
        return msgspec.convert(_plain(table), kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"{title} in pyproject.toml: {error}") from error


def _plain(table: Any) -> Any:
    if not isinstance(table, dict):
        return table
    return {name: float(value) if isinstance(value, Typed) else value for name, value in table.items()}
