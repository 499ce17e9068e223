"""A case's history, read from the pointers in git: neither torch nor DVC is imported."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec

from gm.config import Project
from gm.key import Key
from gm.names import folder_name, matches
from gm.schema import BASELINE, Value
from gm.store.git import find_commit, is_shallow, resolve
from gm.store.history import Pointer, Pointers, case_in, pointers_at, revisions
from gm.store.lineage import Lineage, may_be_renamed, paired, renamed_in
from gm.store.store import Store
from gm.workflows.project.transfer import require_known

Action = Literal["add", "replace", "supersede", "remove", "rename", "unreadable"]


class Logged(Value, frozen=True, kw_only=True, omit_defaults=False):
    case: str
    name: str
    action: Action
    key: Key | None = None
    revision: str | None = None
    reason: str | None = None
    divergent: bool = False
    renamed_from: str | None = None


class Step(Value, frozen=True, kw_only=True, omit_defaults=False):
    """One commit, or with `commit` None what has not been committed yet."""

    commit: str | None = None
    date: str | None = None
    author: str | None = None
    subject: str | None = None
    goldens: tuple[Logged, ...]


class Log(Value, frozen=True, omit_defaults=False):
    commits: tuple[Step, ...]
    shallow: bool  # the clone lacks older commits


def log(store: Store, pattern: str) -> Log:
    """A case's history goes back through its former names, and leaves out other cases that had those names."""
    project = store.project
    head, here = pointers_at(project, resolve(project.root, "HEAD")), pointers_at(project, None)
    steps = [Step(goldens=_between(head, here))] + [
        Step(
            commit=commit.id,
            date=commit.date,
            author=commit.author,
            subject=commit.subject,
            goldens=_of_commit(project, commit.id, pairs),
        )
        for commit, pairs in revisions(project, _folders(pattern, here))
    ]
    known = {name for step in steps for golden in step.goldens for name in (golden.case, golden.renamed_from) if name}
    require_known([pattern], known, ", now or in git's history")
    return Log(tuple(_followed(steps, pattern, here)), is_shallow(project.root))


def _folders(pattern: str, here: Pointers) -> list[str]:
    """Those of one case, and of the cases that have shared a name with it. Empty for any other pattern."""
    if folder_name(pattern) not in here:
        return []
    renamed = renamed_in(here)
    own = set(renamed[folder].names) if (folder := folder_name(pattern)) in renamed else {pattern}
    related = (name for lineage in renamed.values() if own.intersection(lineage.names) for name in lineage.names)
    return sorted(map(folder_name, {*own, *related}))


def _followed(steps: Iterable[Step], pattern: str, here: Pointers) -> Iterator[Step]:
    """Going back in time, each rename hands on to the old name whether the case is asked for.

    A former name that no other case has had counts from the start: a branch may have used it after the rename.
    """
    lineages = renamed_in(here).values()
    users = Counter(name for lineage in lineages for name in set(lineage.names))
    former = (name for lineage in lineages if matches(lineage.case, [pattern]) for name in lineage.names)
    handed = {name: True for name in former if users[name] == 1 and folder_name(name) not in here}

    def is_asked_for(golden: Logged) -> bool:
        old = golden.renamed_from
        by_old_name = old is not None and matches(old, [pattern]) and folder_name(old) not in here
        return by_old_name or handed.get(golden.case, matches(golden.case, [pattern]))

    for step in steps:
        if shown := tuple(filter(is_asked_for, step.goldens)):
            yield msgspec.structs.replace(step, goldens=shown)
        renames = {golden.case: golden for golden in step.goldens if golden.renamed_from}.values()
        earlier = {golden.renamed_from or "": is_asked_for(golden) for golden in renames}
        for golden in renames:
            handed.pop(golden.case, None)
        handed.update(earlier)


def _of_commit(project: Project, commit: str, pairs: list[tuple[Pointer | None, Pointer | None]]) -> tuple[Logged, ...]:
    """Only a commit that may have renamed a case needs both of its sides whole."""
    if any(_gains_a_name(old, new) for old, new in pairs) and (parent := find_commit(project.root, f"{commit}^")):
        edited = {side.folder for pair in pairs for side in pair if side}
        found = _between(pointers_at(project, parent), pointers_at(project, commit))
        return tuple(golden for golden in found if folder_name(golden.case) in edited)
    return tuple(_edit(old, new) for old, new in pairs if old != new)


def _gains_a_name(old: Pointer | None, new: Pointer | None) -> bool:
    """Or loses one, as when a rename is reverted."""
    if not any(side and side.name == BASELINE and may_be_renamed(side) for side in (old, new)):
        return False
    before, after = (side.entry.meta.formerly if side and side.entry else () for side in (old, new))
    return before != after


def _between(old: Pointers, new: Pointers) -> tuple[Logged, ...]:
    return tuple(golden for was, now in paired(old, new) for golden in _of_case(old.get(was, {}), new.get(now, {})))


def _of_case(old: dict[str, Pointer], new: dict[str, Pointer]) -> list[Logged]:
    names = [name for name in sorted({*old, *new}) if old.get(name) != new.get(name)]
    found = [_edit(old.get(name), new.get(name)) for name in names]
    if found and old and new and (was := case_in(old.values())) != (now := case_in(new.values())):
        return [msgspec.structs.replace(golden, case=now, renamed_from=was) for golden in found]
    return found


def _edit(old: Pointer | None, new: Pointer | None) -> Logged:
    last = new or old
    assert last is not None
    entry, before = last.entry, old.entry if old and new else None
    if entry is None:
        case = case_in(filter(None, (new, old)))
        return Logged(case=case, name=last.name, action="unreadable" if new else "remove")
    meta = entry.meta
    opens = entry.is_baseline and before is not None and before.meta.revision != meta.revision
    is_moved = before is not None and before != entry and Lineage.of([entry]).adopt(before) == entry
    changed: Action = "rename" if is_moved else "supersede" if opens else "replace"
    return Logged(
        case=meta.case,
        name=entry.name,
        action="remove" if new is None else "add" if old is None else changed,
        key=meta.key,
        revision=meta.revision,
        reason=meta.reason if new and not is_moved else None,
        divergent=meta.divergent,
    )
