"""A case's history, read from the pointers in git: neither torch nor DVC is imported."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import msgspec

from gm.key import Key
from gm.names import folder_name, matches
from gm.schema import Value
from gm.store.git import is_shallow, resolve
from gm.store.history import Pointer, case_in, pointers_at, revisions
from gm.store.store import Store
from gm.workflows.project.transfer import require_known


class Logged(Value, frozen=True, kw_only=True, omit_defaults=False):
    case: str
    name: str
    action: Literal["add", "replace", "supersede", "remove", "unreadable"]
    key: Key | None = None
    revision: str | None = None
    reason: str | None = None
    divergent: bool = False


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
    project = store.project
    head, here = pointers_at(project, resolve(project.root, "HEAD")), pointers_at(project, None)
    edits = [
        (head.get(folder, {}).get(name), here.get(folder, {}).get(name))
        for folder in sorted(head.keys() | here.keys())
        for name in sorted({*head.get(folder, ()), *here.get(folder, ())})
    ]
    steps = [Step(goldens=_logged(edits))] + [
        Step(commit=commit.id, date=commit.date, author=commit.author, subject=commit.subject, goldens=_logged(pairs))
        for commit, pairs in revisions(project, folder_name(pattern) if folder_name(pattern) in here else None)
    ]
    require_known([pattern], {golden.case for step in steps for golden in step.goldens}, ", now or in git's history")
    narrowed = (
        msgspec.structs.replace(step, goldens=tuple(g for g in step.goldens if matches(g.case, [pattern])))
        for step in steps
    )
    return Log(tuple(step for step in narrowed if step.goldens), is_shallow(project.root))


def _logged(pairs: Iterable[tuple[Pointer | None, Pointer | None]]) -> tuple[Logged, ...]:
    return tuple(_edit(old, new) for old, new in pairs if old != new)


def _edit(old: Pointer | None, new: Pointer | None) -> Logged:
    last = new or old
    assert last is not None
    entry, before = last.entry, old.entry if old and new else None
    if entry is None:
        case = case_in(filter(None, (new, old)))
        return Logged(case=case, name=last.name, action="unreadable" if new else "remove")
    meta = entry.meta
    opens = entry.is_baseline and before is not None and before.meta.revision != meta.revision
    return Logged(
        case=meta.case,
        name=entry.name,
        action="remove" if new is None else "add" if old is None else "supersede" if opens else "replace",
        key=meta.key,
        revision=meta.revision,
        reason=meta.reason if new else None,
        divergent=meta.divergent,
    )
