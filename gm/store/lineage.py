"""Following cases through renames. Each pointer lists its case's former names, so any two commits can be matched."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from gm.fallback import baseline_of
from gm.names import folder_name
from gm.schema import Entry, Former
from gm.store.history import Pointer, Pointers

_MARK = b"formerly:"  # spares parsing the pointers of cases that were never renamed


@dataclass(frozen=True)
class Lineage:
    """Who a case is: its name and its test now, and its former names, oldest first."""

    case: str
    test: str | None
    formerly: tuple[Former, ...]
    revision: str  # empty if it has no baseline

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> Lineage:
        """An older gm drops the former names of the pointers that it writes, so the longest list counts."""
        listed = list(entries)
        meta, baseline = max((e.meta for e in listed), key=lambda meta: len(meta.formerly)), baseline_of(listed)
        return cls(meta.case, meta.test, meta.formerly, baseline.meta.revision if baseline else "")

    def renamed(self, case: str, test: str | None) -> Lineage:
        return Lineage(case, test, (*self.formerly, Former(self.case, self.revision)), self.revision)

    def adopt(self, entry: Entry) -> Entry:
        """The same golden, as one of this case."""
        return replace(entry, meta=replace(entry.meta, case=self.case, test=self.test, formerly=self.formerly))

    @property
    def names(self) -> tuple[str, ...]:
        return (*(former.case for former in self.formerly), self.case)


def lineage_in(pointers: Mapping[str, Pointer]) -> Lineage | None:
    """None if no pointer of the folder can be read."""
    entries = [entry for pointer in pointers.values() if (entry := pointer.entry)]
    return Lineage.of(entries) if entries else None


def may_be_renamed(pointer: Pointer) -> bool:
    return _MARK in pointer.text


def renamed_in(side: Pointers) -> dict[str, Lineage]:
    """The cases that have former names, by folder."""
    found = {folder: lineage_in(own) for folder, own in side.items() if any(map(may_be_renamed, own.values()))}
    return {folder: lineage for folder, lineage in found.items() if lineage and lineage.formerly}


def counterparts(one: Pointers, other: Pointers) -> dict[str, str]:
    """For each folder of one side, the folder of the same case on the other side, if it is there.

    A rename outranks an equal name, which may have been given to a new case since.
    """
    claims = [*_claims(one, other), *((rank, mine, theirs) for rank, theirs, mine in _claims(other, one))]
    by_name = [(folder, folder) for folder in one if folder in other]
    found: dict[str, str] = {}
    taken: set[str] = set()
    for mine, theirs in [*((mine, theirs) for _, mine, theirs in sorted(claims, reverse=True)), *by_name]:
        if mine not in found and theirs not in taken:
            found[mine] = theirs
            taken.add(theirs)
    return found


def paired(old: Pointers, new: Pointers) -> list[tuple[str, str]]:
    """Every case of two sides as its old folder and its new one. The name is empty for a side that lacks the case."""
    same = counterparts(old, new)
    added = new.keys() - same.values()
    pairs = [*((folder, same.get(folder, "")) for folder in old), *(("", folder) for folder in added)]
    return sorted(pairs, key=lambda pair: (pair[1] or pair[0], pair[0]))


def _claims(later: Pointers, earlier: Pointers) -> Iterable[tuple[tuple[int, bool, bool], str, str]]:
    """Each folder of `earlier` that a renamed case of `later` once was, with a rank: its latest name comes first.

    Two cases can have had one name in turn. The revision at which each gave it up tells them apart.
    """
    for folder, lineage in renamed_in(later).items():
        for age, then in enumerate((*lineage.formerly, Former(lineage.case, lineage.revision))):
            old = lineage_in(earlier.get(folder_name(then.case), {}))
            if old and old.formerly == lineage.formerly[:age]:
                rank = age, old.revision == then.revision, _count(old.revision) < _count(then.revision)
                yield rank, folder, folder_name(then.case)


def _count(revision: str) -> int:
    count = revision.partition("-")[0]
    return int(count) if count.isdecimal() else 0
