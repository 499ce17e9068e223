"""Bringing back every golden of a case as a commit had them."""

from __future__ import annotations

from gm.names import matches
from gm.schema import Value
from gm.store.git import SHORT_COMMIT, resolve
from gm.store.history import case_in, keep_uncommitted, pointers_at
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
    then = {case_in(own.values()): own for own in pointers_at(project, commit).values()}
    require_known([pattern], then, f" at {revision}")
    pointers = [pointer for case, own in then.items() if matches(case, [pattern]) for pointer in own.values()]
    wanted = [(pointer, pointer.parse(f" at {commit[:SHORT_COMMIT]}")) for pointer in pointers]
    store.prefetch([entry for _, entry in wanted], from_git=True)
    for _, entry in wanted:
        store.read_version(entry)
    with store.lock():
        now = pointers_at(project, None)
        changed = [
            (pointer, entry) for pointer, entry in wanted if now.get(pointer.folder, {}).get(pointer.name) != pointer
        ]
        kept = {store.pointer_path(entry) for _, entry in wanted}
        folders = sorted({pointer.folder for pointer in pointers})
        extra = [path for folder in folders for path in store.pointers_in(folder) if path not in kept]
        aside = keep_uncommitted(store, [*(store.pointer_path(entry) for _, entry in changed), *extra])
        for pointer, entry in sorted(changed, key=lambda pair: pair[1].is_baseline):
            store.put_back(entry, store.read_version(entry), pointer.text)
        for path in extra:
            store.remove(path)
    removed = tuple(project.show(path.with_suffix("")) for path in extra)
    return Restored(commit, tuple(store.show(entry) for _, entry in changed), removed, tuple(aside))
