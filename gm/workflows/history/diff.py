"""How goldens differ between two commits, or between two keys of one case."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from gm.errors import StoreError, UsageError
from gm.fallback import baseline_of, current, select
from gm.names import matches
from gm.result import Result
from gm.schema import BASELINE, Entry
from gm.store.git import SHORT_COMMIT, merge_base, resolve
from gm.store.history import Pointer, Pointers, case_in, pointers_at
from gm.store.lineage import Lineage, counterparts, paired
from gm.store.store import Store
from gm.workflows.history.changes import CaseChanges, Change, Changes
from gm.workflows.project.transfer import require_known


@dataclass(frozen=True)
class _Pair:
    """One case's goldens on both sides."""

    case: str
    old: list[Entry]
    new: list[Entry]
    renamed_from: str | None

    @classmethod
    def of(cls, old: list[Entry], new: list[Entry]) -> _Pair:
        """Both sides get the new side's name, so that a golden that was only renamed is equal on both."""
        now = Lineage.of(new or old)
        was = old[0].meta.case if old and old[0].meta.case != now.case else None
        return cls(now.case, list(map(now.adopt, old)), list(map(now.adopt, new)), was)

    @property
    def changed(self) -> list[tuple[Entry, Entry | None]]:
        """Each golden that is new or other, with the one that its key was checked against before."""
        fresh = (entry for entry in self.new if entry not in self.old)
        return [(entry, self._before(entry)) for entry in fresh]

    @property
    def left_stale(self) -> list[Entry]:
        """The goldens that are stale on the new side and were not on the old, where they may not have existed."""
        was_stale = [entry for entry in self.old if entry not in current(self.old)]
        return [entry for entry in self.new if entry not in current(self.new) and entry not in was_stale]

    @property
    def needed(self) -> list[Entry]:
        sides = (entry for pair in self.changed for entry in pair)
        return list(filter(None, (*sides, baseline_of(self.old), baseline_of(self.new)))) if self.changed else []

    def _before(self, entry: Entry) -> Entry | None:
        selection = select(self.old, entry.key)
        return next((old for old in self.old if old.name == entry.name), selection.entry if selection else None)


def diff_revisions(store: Store, revisions: Sequence[str], patterns: Sequence[str]) -> Changes:
    """As in git: with no revision it is HEAD, and with fewer than two the new side is the working tree."""
    commits = _sides(store, revisions)
    old, new = (pointers_at(store.project, commit) for commit in commits)
    folders = [(was, now) for was, now in paired(old, new) if patterns or old.get(was) != new.get(now)]
    later = _present_names(store, new) if patterns and commits[1] else {}
    names = {
        (was, now): [*(case_in(own.values()) for own in (new.get(now), old.get(was)) if own)] for was, now in folders
    }
    names |= {(was, now): [*names[was, now], later[now]] for was, now in folders if now in later}
    require_known(patterns, [name for own in names.values() for name in own], " on either side")
    pairs, found, problems = [], [], []
    for (was, now), own in names.items():
        if any(matches(name, patterns) for name in own) and old.get(was) != new.get(now):
            try:
                pairs.append(_Pair.of(_parsed(old.get(was, {}), commits[0]), _parsed(new.get(now, {}), commits[1])))
            except StoreError as error:
                problems.append(Result(case=own[0], precision=None, status="error", message=str(error)))
    store.prefetch([entry for pair in pairs for entry in pair.needed], from_git=True)
    for pair in pairs:
        try:
            found.append(_case_changes(store, pair))
        except StoreError as error:
            problems.append(Result(case=pair.case, precision=None, status="error", message=str(error)))
    return Changes(tuple(case for case in found if case.changes or case.renamed_from), tuple(problems))


def diff_keys(store: Store, revisions: Sequence[str], patterns: Sequence[str], keys: Sequence[str]) -> Changes:
    """The second key against the first, or a lone one against the baseline."""
    if len(patterns) != 1 or len(keys) > 2 or len(revisions) > 1:
        raise UsageError("--key compares two goldens of one case: gm diff [REV] --case CASE --key OLD --key NEW.")
    commit = resolve(store.project.root, revisions[0]) if revisions else None
    then = pointers_at(store.project, commit)
    later = _present_names(store, then) if commit else {}
    stored = {case_in(own.values()): own for own in then.values()}
    stored |= {name: then[folder] for folder, name in later.items()}
    require_known(patterns, stored)
    case, *others = [patterns[0]] if patterns[0] in stored else [name for name in stored if matches(name, patterns)]
    if others:
        raise UsageError(f"--key takes one case, and {patterns[0]!r} matches {1 + len(others)}.")
    entries = _parsed(stored[case], commit)
    old, new = (_named(entries, word) for word in [BASELINE, *keys][-2:])
    baseline = baseline_of(entries)
    store.prefetch(list(filter(None, (old, new, baseline))), from_git=True)

    from gm.workflows.history.compare import Reader, contrast

    reader = Reader(store)
    change = contrast("compare", reader.side(new, baseline), reader.side(old, baseline))
    change = msgspec.structs.replace(change, divergent=new.meta.divergent)
    notes = [f"{entry.name} is stale." for entry in (old, new) if entry not in current(entries)]
    return Changes((CaseChanges(case=case, changes=(change,), notes=tuple(notes)),), ())


def _present_names(store: Store, then: Pointers) -> dict[str, str]:
    """By folder, the name of each case that has been renamed since."""
    now = pointers_at(store.project, None)
    return {was: case_in(now[folder].values()) for was, folder in counterparts(then, now).items() if was != folder}


def _sides(store: Store, revisions: Sequence[str]) -> tuple[str, str | None]:
    root = store.project.root
    if len(revisions) > 2:
        raise UsageError("gm diff takes at most two revisions. Name cases with --case.")
    first = revisions[0] if revisions else "HEAD"
    for dots in ("...", "..") if len(revisions) == 1 else ():
        if dots in first:
            old, new = (side or "HEAD" for side in first.split(dots, 1))
            return merge_base(root, old, new) if dots == "..." else resolve(root, old), resolve(root, new)
    try:
        return resolve(root, first), resolve(root, revisions[1]) if revisions[1:] else None
    except UsageError as error:
        if case := next((word for word in revisions if store.entries(word)), None):
            raise UsageError(f"{case!r} is a case, not a revision. Give it as --case {case}.") from error
        raise


def _parsed(pointers: dict[str, Pointer], commit: str | None) -> list[Entry]:
    return [pointer.parse(f" at {commit[:SHORT_COMMIT]}" if commit else "") for pointer in pointers.values()]


def _named(entries: Sequence[Entry], word: str) -> Entry:
    """A golden by its name, or by parts of its key that no other has, such as `sm_90,fp16`. Stale ones come last."""
    exact = [entry for entry in entries if entry.name == word]
    found = exact or [entry for entry in entries if all(part in entry.key.slug for part in word.lower().split(","))]
    found = [entry for entry in found if entry in current(entries)] or found
    if len(found) != 1:
        names = ", ".join(entry.name for entry in found or entries)
        raise UsageError(f"--key {word} fits {len(found) or 'no'} goldens. Choose from {names}.")
    return found[0]


def _case_changes(store: Store, pair: _Pair) -> CaseChanges:
    old, new = baseline_of(pair.old), baseline_of(pair.new)
    names = {entry.name for entry in pair.new}
    removed = [Change(name=entry.name, key=entry.key, action="remove") for entry in pair.old if entry.name not in names]
    return CaseChanges(
        case=pair.case,
        renamed_from=pair.renamed_from,
        old_revision=old.meta.revision if old else None,
        new_revision=new.meta.revision if new else None,
        changes=(*(_contrasts(store, pair) if pair.changed else ()), *removed),
        stale=tuple(entry.name for entry in pair.left_stale),
    )


def _contrasts(store: Store, pair: _Pair) -> list[Change]:
    from gm.workflows.history.compare import Reader, contrast  # it imports torch, which an empty diff does without

    reader, found = Reader(store), []
    for entry, before in pair.changed:
        change = contrast(
            "replace" if before and before.name == entry.name else "add",
            reader.side(entry, baseline_of(pair.new)),
            reader.side(before, baseline_of(pair.old)) if before else None,
        )
        found.append(msgspec.structs.replace(change, reason=entry.meta.reason, divergent=entry.meta.divergent))
    return found
