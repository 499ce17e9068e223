"""Renaming cases. Only pointers change, since a golden's data does not hold its name."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from gm.errors import StoreError, UsageError
from gm.names import folder_name, suggestion
from gm.schema import Entry, Provenance, Value
from gm.store.format import hash_of
from gm.store.history import pointers_at
from gm.store.lineage import Lineage
from gm.store.pending import CandidateFile, Pending
from gm.store.pointer import POINTER_SUFFIX, parse_pointer
from gm.store.store import Store
from gm.workflows.history.renaming import Renaming, owner_of

Placed = dict[Path, Entry]  # goldens by their pointer, which may be in another case's folder


class Renamed(Value, frozen=True, omit_defaults=False):
    old: str
    new: str
    test: str | None
    goldens: tuple[str, ...]  # under the new name
    candidates: tuple[str, ...]


class Moved(Value, frozen=True, omit_defaults=False):
    renamed: tuple[Renamed, ...]  # empty if an earlier run did it all


@dataclass(frozen=True)
class _Move:
    old: str
    new: Lineage
    goldens: Placed
    candidates: Sequence[CandidateFile]


def move(store: Store, old: str, new: str) -> Moved:
    """Nothing changes unless every case can be renamed. After a kill, the same call finishes the job."""
    renaming = Renaming.parse(old, new)
    with store.lock():
        stored, waiting = _stored(store, renaming), _waiting(store)
        moves = [
            _plan(store, case, name, stored, waiting.get(case, []))
            for case in sorted({*stored, *waiting})
            if (name := renaming.of(case)) is not None
        ]
        if not moves and not any(_is_done(renaming, Lineage.of(own.values())) for own in stored.values()):
            raise UsageError(
                f"No golden is recorded for {old!r}.{suggestion(old, stored)} `gm status` lists the cases. Name a test "
                "by its path from the project's root."
            )
        return Moved(tuple(_carry_out(store, each) for each in moves))


def _stored(store: Store, renaming: Renaming) -> dict[str, Placed]:
    """By the case that each pointer names. A person or a merge may have put it in the new folder already."""
    found: dict[str, Placed] = {}
    broken: dict[str, StoreError] = {}
    for folder, pointers in pointers_at(store.project, None).items():
        for name, pointer in pointers.items():
            path = store.project.goldens / folder / f"{name}{POINTER_SUFFIX}"
            try:
                entry = parse_pointer(pointer.text, name, store.project.show(path))
                found.setdefault(entry.meta.case, {})[path] = entry
            except StoreError as error:
                broken[folder] = error
    for case in (*found, renaming.old):
        for name in (case, new) if (new := renaming.of(case)) else ():
            if folder_name(name) in broken:
                raise broken[folder_name(name)]
    return found


def _waiting(store: Store) -> dict[str, list[CandidateFile]]:
    found: dict[str, list[CandidateFile]] = {}
    for path in Pending(store.project.pending).files():
        with contextlib.suppress(StoreError):  # a damaged one can never be accepted
            candidate = CandidateFile.open(path)
            found.setdefault(candidate.provenance.case, []).append(candidate)
    return found


def _is_done(renaming: Renaming, lineage: Lineage) -> bool:
    return bool(lineage.formerly) and renaming.of(lineage.formerly[-1].case) == lineage.case


def _plan(store: Store, case: str, name: str, stored: Mapping[str, Placed], waiting: list[CandidateFile]) -> _Move:
    """The new name may have goldens only if they came from this case: by a run that was killed, or before a merge."""
    goldens, there = stored.get(case, {}), stored.get(name, {})
    old = Lineage.of(goldens.values()) if goldens else Lineage(case, waiting[0].provenance.test, (), "")
    new = old.renamed(name, owner_of(store.project.root, name, case, old.test))
    if there and goldens and not old.revision and (begun := Lineage.of(there.values())).names == new.names:
        new = begun
    is_free = not there or (goldens and Lineage.of(there.values()).formerly == new.formerly)
    for path, entry in goldens.items():
        target = store.pointer_path(moved := new.adopt(entry))
        is_free = is_free and (target == path or not target.exists() or there.get(target) == moved)
    if not is_free:
        folder = store.project.show(store.project.goldens / folder_name(name))
        raise UsageError(
            f"{name} has goldens already, so nothing was renamed. To give it those of {case} instead, delete "
            f"{folder} and run this again."
        )
    return _Move(case, new, goldens, waiting)


def _carry_out(store: Store, move: _Move) -> Renamed:
    """Baselines come last: the new name is not in use until it has every key, and the old one keeps its revision."""
    candidates = [path for file in move.candidates if (path := _move_candidate(store, file, move.new))]
    ordered = sorted(move.goldens.items(), key=lambda item: item[1].is_baseline)
    moved = {path: move.new.adopt(entry) for path, entry in ordered}
    for path, entry in moved.items():
        store.copy(path, entry)
    for path, entry in moved.items():
        if path != store.pointer_path(entry):
            store.remove(path)
    goldens = tuple(sorted(map(store.show, moved.values())))
    return Renamed(move.old, move.new.case, move.new.test, goldens, tuple(map(store.project.show, candidates)))


def _move_candidate(store: Store, file: CandidateFile, new: Lineage) -> Path | None:
    """It replaces no candidate that the new name has of its own. A damaged one stays, and can never be accepted."""
    try:
        golden = file.load()
    except StoreError:
        return None
    pending = Pending(store.project.pending)
    made = replace(file.provenance, case=new.case, test=new.test, md5=hash_of(golden))
    path = pending.path(new.case, file.key, baseline_only=made.baseline_only)
    if path.exists() and not _holds(path, made):
        path = pending.place_of(CandidateFile(Path(), file.name, file.record, made))
    pending.add(golden, made, path)
    file.path.unlink(missing_ok=True)
    return path


def _holds(path: Path, made: Provenance) -> bool:
    with contextlib.suppress(StoreError):
        return replace(CandidateFile.open(path).provenance, seal=made.seal) == made
    return False
