"""Which choice would record a case's candidates. The accept rules are asked, so advice cannot differ from them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from gm.choice import Choice
from gm.errors import GmError
from gm.key import Key
from gm.names import folder_name
from gm.result import Result
from gm.schema import Entry
from gm.store.pending import CandidateFile, Pending
from gm.store.store import Store
from gm.workflows.accept.contents import Contents
from gm.workflows.accept.outcomes import CandidateFacts, Held, Ruling, Superseding
from gm.workflows.accept.rules import rule_on
from gm.workflows.request import Decision


@dataclass(frozen=True)
class Choices:
    only: Choice | None  # None if both would do, or neither
    supersedes_by_default: bool


def rehearse(
    entries: Sequence[Entry], candidates: Sequence[CandidateFacts], decision: Decision, contents: Contents
) -> Choices:
    """Superseding counts once it opens a revision: what then still differs gets a choice of its own."""
    disagree = functools.cache(contents.disagree)

    def ruling(choice: Choice | None) -> Ruling:
        tried = msgspec.structs.replace(decision, reason="a rehearsal", choice=choice)
        return rule_on(entries, candidates, tried, disagree, contents.amend)

    def supersedes(choice: Choice | None) -> bool:
        return any(isinstance(outcome, Superseding) for outcome in ruling(choice).outcomes)

    can_diverge = not any(isinstance(outcome, Held) for outcome in ruling("diverge").outcomes)
    if not supersedes("supersede"):
        return Choices("diverge" if can_diverge else None, supersedes_by_default=False)
    return Choices(None if can_diverge else "supersede", supersedes(None))


class Rehearsals:
    """Gives failures the choices of their case as a whole: a recording takes all of its precisions, or none."""

    def __init__(self, store: Store) -> None:
        self._store, self._choices = store, functools.cache(self._rehearse)

    def with_choices(self, result: Result) -> Result:
        is_disputed = result.message is None  # and not just without a golden of its own
        found = self._choices(result.case, result.key.at("fp32")) if result.key and is_disputed else None
        if found is None:
            return result
        default: Choice | None = "supersede" if found.supersedes_by_default else None
        return msgspec.structs.replace(result, open_choice=found.only, default_choice=default)

    def _rehearse(self, case: str, here: Key) -> Choices | None:
        """None if the candidates are not at hand. That must not change a verdict."""
        try:
            entries = self._store.entries(case)
            contents, candidates = Contents(self._store, entries), list[CandidateFacts]()
            for file in self._waiting(case):
                if file.key.at("fp32") == here:  # a recording asks for fp32 too, though this check may not have
                    asked = msgspec.structs.replace(file.provenance, baseline_only=False)
                    candidates.append(replace(contents.load(file), provenance=asked))
                elif file.provenance.baseline_only:
                    candidates.append(contents.load(file))
            return rehearse(entries, candidates, Decision(), contents) if candidates else None
        except (GmError, OSError):
            return None

    def _waiting(self, case: str) -> list[CandidateFile]:
        paths = (
            path
            for path in Pending(self._store.project.pending).files()
            if path.name.startswith(f"{folder_name(case)}.")
        )
        return [file for file in map(CandidateFile.open, paths) if file.provenance.case == case]
