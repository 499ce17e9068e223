"""What the accept rules are told about a candidate, and what they can decide about it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from gm.choice import Choice
from gm.key import Key
from gm.result import Difference, Needs
from gm.schema import Entry, Origin, Provenance


@dataclass(frozen=True, eq=False)
class CandidateFacts:
    """A candidate without its tensors."""

    name: str
    key: Key
    origin: Origin
    md5: str  # of the golden that it would become
    provenance: Provenance


@dataclass(frozen=True)
class Written:
    """It becomes a golden, or gives its options to the golden that it agrees with."""

    candidate: CandidateFacts
    entry: Entry
    follows: Entry | None = None  # the golden that its key was checked against until now


@dataclass(frozen=True)
class Superseding:
    """It becomes the baseline of a new revision."""

    candidate: CandidateFacts
    entry: Entry
    follows: Entry | None  # the old baseline
    left_stale: int  # goldens that no candidate replaces


@dataclass(frozen=True)
class Amending:
    """It gives its options to the baseline, which no other outcome reports."""

    candidate: CandidateFacts
    entry: Entry


@dataclass(frozen=True)
class Unchanged:
    candidate: CandidateFacts
    entry: Entry


@dataclass(frozen=True)
class RuledOut:
    """Why one of the two choices cannot be taken."""

    why: Literal["own key", "other versions", "a lane passes", "disagrees with the new baseline too"]
    baseline: Key
    lane: str | None = None


@dataclass(frozen=True)
class Held:
    """It stays pending. With no `needs` of its own, it waits for another candidate of its case."""

    candidate: CandidateFacts
    needs: Needs | None
    differences: Sequence[Difference]
    open_choice: Choice | None = None
    ruled_out: RuledOut | None = None


@dataclass(frozen=True)
class Stale:
    """Something that it was judged by has moved since."""

    candidate: CandidateFacts
    moved: Literal["revision", "golden", "holder"]
    revision: str | None  # the case's, now


@dataclass(frozen=True)
class Conflict:
    """It is one of several candidates for one key that disagree."""

    candidate: CandidateFacts
    among: Sequence[CandidateFacts]


@dataclass(frozen=True)
class LaneConflict:
    """A lane with the same key has just passed against the golden that it would replace."""

    candidate: CandidateFacts
    lane: str


@dataclass(frozen=True)
class NoBaseline:
    candidate: CandidateFacts


CandidateOutcome = Written | Superseding | Amending | Unchanged | Held | Stale | Conflict | LaneConflict | NoBaseline


@dataclass
class Ruling:
    """What is decided about the candidates of one case. New entries lack their size and their `outputs`."""

    entries: list[Entry]  # the case's goldens after the writes
    writes: list[Entry] = field(default_factory=list)  # in order: the baseline comes first
    outcomes: list[CandidateOutcome] = field(default_factory=list)
    done: list[CandidateFacts] = field(default_factory=list)  # no longer needed once the writes are made
    held: list[CandidateFacts] = field(default_factory=list)  # still pending
    held_baselines: list[CandidateFacts] = field(default_factory=list)  # baseline-only ones, kept for those
    duplicates: dict[CandidateFacts, list[CandidateFacts]] = field(default_factory=dict)  # they share its outcome

    def with_duplicates(self, candidate: CandidateFacts) -> list[CandidateFacts]:
        return [candidate, *self.duplicates.get(candidate, ())]
