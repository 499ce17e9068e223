"""Goldens that can go. A baseline goes only with its whole case, once nothing checks that case."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from gm.cases.declare import Case
from gm.errors import StoreError
from gm.fallback import baseline_of, current, select
from gm.key import PRECISIONS
from gm.names import matches
from gm.schema import Entry, Value
from gm.store.history import keep_uncommitted
from gm.store.store import Store
from gm.workflows.accept.widening import widenings
from gm.workflows.check.verdict import Subject
from gm.workflows.history.compare import Reader, gap
from gm.workflows.orphans.narrowed import recorded_scope
from gm.workflows.orphans.prunable import find_orphans
from gm.workflows.project.transfer import require_known

Kind = Literal["stale", "orphaned", "redundant"]


class Prunable(Value, frozen=True):
    case: str
    golden: str
    kind: Kind
    why: str


class Narrowed(Value, frozen=True):
    """A case whose baseline stays, and is no longer to be checked at some precisions or on some backends."""

    case: str
    dropped: tuple[str, ...]


@dataclass
class Listing:
    stored: dict[str, list[Entry]]  # what was judged
    goldens: list[tuple[Entry, Prunable]] = field(default_factory=list)
    narrowed: list[tuple[Entry, Narrowed]] = field(default_factory=list)  # each with its baseline as it will be
    notes: list[str] = field(default_factory=list)


def list_prunable(store: Store, patterns: Sequence[str], *, redundant: bool) -> Listing:
    stored, broken = store.scan()
    require_known(patterns, [*stored, *broken])
    listing = Listing({case: entries for case, entries in stored.items() if matches(case, patterns)})
    orphans = find_orphans(store.project, listing.stored)
    listing.notes += [*orphans.notes, *(str(error) for folder, error in broken.items() if matches(folder, patterns))]
    for declared in orphans.cases:
        try:
            listing.narrowed += _narrowed(Subject(store, declared.name, None, stored[declared.name]), declared)
        except StoreError as error:
            listing.notes.append(f"{declared.name} was not judged narrowed. {error}")
    found: list[tuple[Entry, Kind, str]] = [(entry, "orphaned", why) for entry, why in orphans.goldens]
    gone = {store.show(entry) for entry, _ in orphans.goldens}
    left = {case: [e for e in entries if store.show(e) not in gone] for case, entries in listing.stored.items()}
    if redundant:
        store.prefetch([entry for entries in left.values() if len(entries) > 1 for entry in current(entries)])
    for case, entries in left.items():
        if entries and baseline_of(entries) is None:
            listing.notes.append(f"{case} is kept, because it has no baseline to judge by. Restore that from git.")
            continue
        live = current(entries)
        found += [(e, "stale", f"accepted under revision {e.meta.revision}") for e in entries if e not in live]
        try:
            found += [(entry, "redundant", why) for entry, why in _redundant(store, live)] if redundant else []
        except StoreError as error:
            listing.notes.append(f"No golden of {case} was judged redundant. {error}")
    listing.goldens = [(entry, Prunable(entry.meta.case, store.show(entry), kind, why)) for entry, kind, why in found]
    return listing


def prune(store: Store, listing: Listing) -> list[str]:
    """Remove what was listed, baselines last. Returns the copies of the pointers that git could not bring back."""
    entries = sorted((entry for entry, _ in listing.goldens), key=lambda entry: entry.is_baseline)
    baselines = [entry for entry, _ in listing.narrowed]
    with store.lock():
        for case in dict.fromkeys(entry.meta.case for entry in (*entries, *baselines)):
            if store.entries(case) != listing.stored[case]:
                raise StoreError(
                    f"The goldens of {case} changed meanwhile, so nothing was removed. Run `gm prune` again."
                )
        aside = keep_uncommitted(store, map(store.pointer_path, entries))
        for entry in baselines:
            store.write(entry, store.read_bytes(entry))
        for entry in entries:
            store.remove(store.pointer_path(entry))
    return aside


def _narrowed(subject: Subject, case: Case) -> list[tuple[Entry, Narrowed]]:
    baseline, before = subject.baseline, recorded_scope(subject)
    if baseline is None or before is None or not (dropped := before.beyond(case.scope)):
        return []
    meta = msgspec.structs.replace(baseline.meta, scope=case.scope)
    return [(msgspec.structs.replace(baseline, meta=meta), Narrowed(case.name, tuple(dropped)))]


def _redundant(store: Store, live: list[Entry]) -> list[tuple[Entry, str]]:
    """Two goldens can each be the other's fallback, so every removal is judged together with those before it."""
    reader, kept, gone = Reader(store), live, list[Entry]()
    spare = (entry for entry in live if not entry.is_baseline and not entry.meta.divergent)
    for entry in sorted(spare, key=lambda entry: -PRECISIONS.index(entry.key.precision)):
        rest = [other for other in kept if other != entry]
        if all(_stand_in(reader, removed, rest) for removed in (*gone, entry)):
            kept, gone = rest, [*gone, entry]
    return [(entry, f"it passes against {_stand_in(reader, entry, kept)}") for entry in gone]


def _stand_in(reader: Reader, entry: Entry, others: list[Entry]) -> str | None:
    """The fallback's name, if it passes this golden and allows as much noise as was measured for it."""
    selection = select(others, entry.key)
    if selection is None:
        return None
    golden, fallback = reader.golden(entry), reader.golden(selection.entry)
    if entry.key.precision not in fallback.record.precisions or widenings(fallback, golden):
        return None
    return selection.entry.name if gap(golden, fallback, selection.entry.name).agrees else None
