"""Following cases through renames, which show in git as a baseline that moves to another folder."""

from __future__ import annotations

from collections.abc import Iterable

from gm.config import GOLDENS, Project
from gm.schema import BASELINE, Meta
from gm.store.git import git
from gm.store.history import Pointers, pointers_at


def later_names(project: Project, good: str, bad: str, cases: Iterable[str]) -> dict[str, list[Meta]]:
    """For each case of the good commit, the records of its baseline under the names that it gets on the way to bad."""
    names: dict[str, list[Meta]] = {case: [] for case in cases}
    first = {case: case for case in names}
    options = ("--reverse", "--topo-order", "--full-history", "--no-merges", "--no-renames", "--diff-filter=D")
    printed = git(project.root, "log", *options, "--no-show-signature", "--format=%H", f"{good}..{bad}", "--", GOLDENS)
    for commit in (printed or b"").decode().split():
        before, after = (_baselines(pointers_at(project, side)) for side in (f"{commit}^", commit))
        new = [meta for case, meta in after.items() if case not in before]
        for case in sorted((before.keys() - after.keys()) & first.keys()):
            if moved := next((meta for meta in new if meta.md5 == before[case].md5), None):
                new.remove(moved)
                first[moved.case] = first[case]
                names[first[case]].append(moved)
    return names


def _baselines(pointers: Pointers) -> dict[str, Meta]:
    entries = (own[BASELINE].entry for own in pointers.values() if BASELINE in own)
    return {entry.meta.case: entry.meta for entry in entries if entry}
