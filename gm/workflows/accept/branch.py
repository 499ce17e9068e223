"""Candidates from a commit outside this branch, such as those of another pull request's run.

A commit is on the branch if it is HEAD or an ancestor of it, or was the branch's tip in this clone before an amend or a
rebase. The merge that GitHub makes to test a pull request is judged by that request's own commit.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

from gm.result import Result
from gm.store.git import SHORT_COMMIT, head_commit, was_on_branch
from gm.store.pending import CandidateFile
from gm.store.store import Store


@functools.lru_cache(maxsize=16)  # the candidates of one run share a commit
def is_on_this_branch(store: Store, commit: str) -> bool:
    """Without a history there is no branch to be outside of."""
    return commit == store.head or head_commit(store.project.root) is None or was_on_branch(store.project.root, commit)


def from_other_branches(store: Store, cases: Iterable[Sequence[CandidateFile]]) -> dict[str, list[CandidateFile]]:
    """By where they were made, in words that follow "made"."""
    found: dict[str, list[CandidateFile]] = {}
    for candidate in (candidate for own in cases for candidate in own):
        if origin := _foreign_origin(store, candidate):
            found.setdefault(origin, []).append(candidate)
    return found


def _foreign_origin(store: Store, candidate: CandidateFile) -> str | None:
    """Changes that were made in this checkout and have all left it were undone, or committed to another branch."""
    made = candidate.provenance
    if made.commit and not is_on_this_branch(store, made.commit):
        return f"at commit {made.commit[:SHORT_COMMIT]}, which is not on this branch"
    is_own = candidate.path.parent.resolve() == store.project.pending.resolve()
    if is_own and made.edits and made.commit == store.head and not store.edits:
        return "with uncommitted changes that are no longer here"
    return None


def not_taken(strangers: Mapping[str, Sequence[CandidateFile]], command: str) -> list[Result]:
    """`command` would take them."""
    return [
        Result(
            case=made.case,
            test=made.test,
            precision=candidate.key.precision,
            key=candidate.key,
            status="refused",
            candidates=(candidate.name,),
            message=f"{candidate.name} was made {origin}, so it was left as it is. Check out the code that made it, or "
            f"drop it with `gm reject`. To take it all the same: {command}",
        )
        for origin, candidates in strangers.items()
        for candidate in candidates
        if not (made := candidate.provenance).baseline_only
    ]
