"""Noticing that goldens in git grow large, or that git does not have them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gm.errors import StoreError
from gm.result import Result
from gm.schema import Entry
from gm.store.git import tracked_files
from gm.store.store import Store

_LARGE_GOLDEN = 100_000  # bytes: a sketch takes about 12 kB, so below this it saves little
_LARGE_STORE = 2_000_000  # bytes: a few revisions of this much outweigh the source of most projects


def size_hint(store: Store, results: Sequence[Result]) -> str | None:
    """Advice, if a recording wrote large goldens and the store in git has become large."""
    project, written = store.project, {result.case for result in results if result.status == "written"}
    if not (written and store.dvc and store.dvc.git_store) or project.config.sketch_above_kb is not None:
        return None
    if all(entry.size < _LARGE_GOLDEN for case in written for entry in store.entries(case)):
        return None
    sizes = {case: sum(entry.size for entry in entries) for case, entries in store.scan()[0].items()}
    if sum(sizes.values()) < _LARGE_STORE:
        return None
    largest = max(sizes, key=sizes.__getitem__)
    return (
        f"hint: The goldens take {sum(sizes.values()) / 1e6:.1f} MB in git, {largest} the most with "
        f"{sizes[largest] / 1e6:.1f} MB. To keep large tensors as sketches, set `sketch-above-kb = 64` in [tool.gm] "
        "and regenerate with --supersede and a reason. To keep them whole outside git: gm init --remote URL"
    )


def untracked(store: Store, entries: Iterable[Entry]) -> list[Entry]:
    """The goldens whose data belongs in git, and is not in its index. Outside a repository there are none."""
    objects = store.dvc.git_store if store.dvc else None
    if objects is None or (tracked := tracked_files(objects.root.parent)) is None:
        return []
    return [entry for entry in entries if objects.path(entry.meta.md5) not in tracked]


def untracked_warning(store: Store, results: Sequence[Result]) -> str | None:
    """A warning, if checks used goldens whose data a clone of this repository would lack."""
    objects = store.dvc.git_store if store.dvc else None
    used = {result.golden: result.case for result in results if result.golden}
    if not objects or not used:
        return None
    entries = (entry for case in set(used.values()) for entry in store.entries(case) if store.show(entry) in used)
    try:
        count = len(untracked(store, entries))
    except StoreError as error:
        return f"warning: gm cannot tell whether git tracks the goldens' data. {error}"
    if not count:
        return None
    return (
        f"warning: git does not track the data of {count} golden{'s' * (count > 1)}, so no other checkout can use "
        f"{'them' if count > 1 else 'it'}. Run `git add {store.project.show(objects.root)}`, and commit."
    )
