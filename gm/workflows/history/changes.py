"""What `gm review` and `gm diff` find. These values are also the JSON that they print."""

from __future__ import annotations

from typing import Literal

from gm.choice import Choice
from gm.key import Key
from gm.result import Difference, Needs, Result
from gm.schema import Cause, Phase, Value

Action = Literal["add", "replace", "remove", "keep", "compare"]


class Distance(Value, frozen=True, omit_defaults=False):
    """Each output's distance from a golden, worst first, as a multiple of that golden's limit."""

    against: str  # the golden's name within its case
    outputs: tuple[Difference, ...]
    unjudged: tuple[str, ...]  # how outputs differ that only the user's own comparator can judge

    @property
    def agrees(self) -> bool:
        return not self.unjudged and not any(difference.failed for difference in self.outputs)


class Change(Value, frozen=True, kw_only=True, omit_defaults=False):
    """One golden, old against new. For a new key, the old one is the golden that the key fell back to."""

    name: str
    key: Key
    action: Action
    reason: str | None = None
    divergent: bool = False
    cause: Cause | None = None
    where: str | None = None
    step: int | None = None  # of a run: the first that differs, and the part of it
    phase: Phase | None = None
    environment: tuple[str, ...] = ()  # how it differs from the old one's
    new_to_old: Distance | None = None
    new_to_baseline: Distance | None = None  # None where that would repeat `new_to_old`, or the new one is the baseline
    old_to_baseline: Distance | None = None
    widens: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    candidate: str | None = None
    commit: str | None = None


class CaseChanges(Value, frozen=True, kw_only=True, omit_defaults=False):
    case: str
    renamed_from: str | None = None
    old_revision: str | None = None
    new_revision: str | None = None
    changes: tuple[Change, ...] = ()
    needs: Needs | None = None
    open_choice: Choice | None = None  # the one choice left, if the other is ruled out
    stale: tuple[str, ...] = ()  # goldens that the new revision leaves behind
    missing_lanes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


class Changes(Value, frozen=True, omit_defaults=False):
    cases: tuple[CaseChanges, ...]
    problems: tuple[Result, ...]  # candidates that are refused, and goldens that cannot be read
