"""The goldens that every run of a bisection is checked against."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gm.bisect.scratch import remove
from gm.config import GOLDENS
from gm.errors import StoreError
from gm.fallback import current
from gm.names import folder_name
from gm.schema import Entry
from gm.store.pointer import DATA_SUFFIX, POINTER_SUFFIX, dump_pointer
from gm.store.store import Store


@dataclass(frozen=True)
class Pinned:
    entry: Entry
    data: bytes | None  # None if it is nowhere to be had, which matters only if a check selects it


def pin(store: Store, cases: Iterable[Sequence[Entry]]) -> list[Pinned]:
    """Fetch the current goldens of some cases, from any commit. The working files are left alone."""
    entries = [entry for own in cases for entry in current(own)]
    store.prefetch(entries, from_git=True)
    return [Pinned(e, store.read_version(e) if e.is_baseline else _read_if_there(store, e)) for e in entries]


def put_in_place(pinned: Sequence[Pinned], root: Path) -> None:
    """Make these the only goldens of their cases in a scratch project."""
    folders = {each.entry.meta.case: root / GOLDENS / folder_name(each.entry.meta.case) for each in pinned}
    for folder in folders.values():
        remove(folder)
        folder.mkdir()
    for each in pinned:
        folder = folders[each.entry.meta.case]
        (folder / f"{each.entry.name}{POINTER_SUFFIX}").write_bytes(dump_pointer(each.entry))
        if each.data is not None:
            (folder / f"{each.entry.name}{DATA_SUFFIX}").write_bytes(each.data)


def _read_if_there(store: Store, entry: Entry) -> bytes | None:
    with contextlib.suppress(StoreError):
        return store.read_version(entry)
    return None
