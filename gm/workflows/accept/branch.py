"""Candidates from a commit outside this branch, such as those of another pull request's run."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from gm.result import Result
from gm.store.git import SHORT_COMMIT, head_commit, was_on_branch
from gm.store.pending import CandidateFile
from gm.store.store import Store


@functools.lru_cache(maxsize=16)  # the candidates of one run share a commit
def is_on_this_branch(store: Store, commit: str) -> bool:
    """Without a history there is no branch to be outside of."""
    return commit == store.head or head_commit(store.project.root) is None or was_on_branch(store.project.root, commit)


def from_other_branches(store: Store, cases: Iterable[Sequence[CandidateFile]]) -> dict[str, list[CandidateFile]]:
    """By the commit that they were made at."""
    found: dict[str, list[CandidateFile]] = {}
    for candidate in (candidate for own in cases for candidate in own):
        if (commit := candidate.provenance.commit) and not is_on_this_branch(store, commit):
            found.setdefault(commit, []).append(candidate)
    return found


def not_taken(candidates: Iterable[CandidateFile], command: str) -> list[Result]:
    """`command` would take them."""
    return [
        Result(
            case=made.case,
            test=made.test,
            precision=candidate.key.precision,
            key=candidate.key,
            status="refused",
            candidates=(candidate.name,),
            message=f"{candidate.name} was made at commit {(made.commit or '')[:SHORT_COMMIT]}, which is not on this "
            f"branch, so it was left as it is. Check out or pull that commit. To take it all the same: {command}",
        )
        for candidate in candidates
        if not (made := candidate.provenance).baseline_only
    ]
