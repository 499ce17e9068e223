"""Bringing back every golden of a case as a commit had them."""

from __future__ import annotations

from gm.errors import UsageError
from gm.names import folder_name, matches
from gm.schema import Entry, Value
from gm.store.git import SHORT_COMMIT, resolve
from gm.store.history import Pointer, Pointers, case_in, keep_uncommitted, pointers_at
from gm.store.lineage import Lineage, counterparts, lineage_in, renamed_in
from gm.store.pointer import dump_pointer
from gm.store.store import Store
from gm.workflows.project.transfer import require_known


class Restored(Value, frozen=True, omit_defaults=False):
    commit: str
    restored: tuple[str, ...]
    removed: tuple[str, ...]  # goldens that the commit did not have
    kept_aside: tuple[str, ...]  # copies of the pointers that were never committed


def restore(store: Store, pattern: str, revision: str) -> Restored:
    """No pointer changes until all the data is at hand.

    A kill leaves each pointer old or new. A case's baseline comes after its other goldens, which are stale until then.
    """
    project, commit = store.project, resolve(store.project.root, revision)
    then, present = pointers_at(project, commit), pointers_at(project, None)
    wanted = [
        _under(lineage, pointer, pointer.parse(f" at {commit[:SHORT_COMMIT]}"))
        for folder, lineage in _asked_for(pattern, then, present, revision).items()
        for pointer in then[folder].values()
    ]
    store.prefetch([entry for _, entry in wanted], from_git=True)
    for _, entry in wanted:
        store.read_version(entry)
    with store.lock():
        now = pointers_at(project, None)
        changed = [
            (pointer, entry) for pointer, entry in wanted if now.get(pointer.folder, {}).get(pointer.name) != pointer
        ]
        kept = {store.pointer_path(entry) for _, entry in wanted}
        folders = sorted({pointer.folder for pointer, _ in wanted})
        extra = [path for folder in folders for path in store.pointers_in(folder) if path not in kept]
        aside = keep_uncommitted(store, [*(store.pointer_path(entry) for _, entry in changed), *extra])
        for pointer, entry in sorted(changed, key=lambda pair: pair[1].is_baseline):
            store.put_back(entry, store.read_version(entry), pointer.text)
        for path in extra:
            store.remove(path)
    removed = tuple(project.show(path.with_suffix("")) for path in extra)
    return Restored(commit, tuple(store.show(entry) for _, entry in changed), removed, tuple(aside))


def _asked_for(pattern: str, then: Pointers, present: Pointers, revision: str) -> dict[str, Lineage | None]:
    """The commit's folders that the pattern means, each with who its case is today if it has been renamed."""
    same, renamed = counterparts(then, present), renamed_in(present)
    today = {was: lineage_in(present[now]) if now != was else renamed.get(now) for was, now in same.items()}
    old_names = {folder: case_in(own.values()) for folder, own in then.items()}
    names = old_names | {folder: lineage.case for folder, lineage in today.items() if lineage}
    taken = set(same.values())  # a case that is gone cannot come back under a name that another has taken over
    names = {folder: name for folder, name in names.items() if folder in same or folder not in taken}
    asked = {folder: today.get(folder) for folder, name in names.items() if matches(name, [pattern])}
    for folder, name in names.items() if not asked else ():
        if matches(old_names[folder], [pattern]):
            raise UsageError(
                f"The case that was {old_names[folder]} at {revision} is now {name}. Restore it under that name. "
                "`gm mv` can give it the old one back."
            )
    require_known([pattern], names.values(), f" at {revision}")
    return asked


def _under(lineage: Lineage | None, pointer: Pointer, entry: Entry) -> tuple[Pointer, Entry]:
    if lineage is None or (moved := lineage.adopt(entry)) == entry:
        return pointer, entry
    return Pointer(folder_name(lineage.case), pointer.name, dump_pointer(moved)), moved
