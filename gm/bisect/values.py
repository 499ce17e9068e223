"""What a bisection is asked, what it reports on the way, and what it finds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from gm.bisect.search import Verdict
from gm.result import Result
from gm.workflows.request import Request


@dataclass(frozen=True)
class Question:
    request: Request  # its one pattern names the case
    good: str
    bad: str
    lane: str | None = None


@dataclass(frozen=True)
class RunReport:
    """One finished run."""

    title: str
    verdict: Verdict
    reason: str  # why it was skipped
    runs_left: int


@dataclass(frozen=True)
class BisectListener:
    tell: Callable[[str], None]
    ran: Callable[[RunReport], None]


class Bisection(msgspec.Struct, frozen=True, kw_only=True):
    """The JSON of `gm bisect`. Commits are given by their full id, and releases by their version."""

    first_bad: str | None  # None if skips leave several suspects
    last_good: str
    suspects: tuple[str, ...]  # oldest first. Only the last one is known to fail
    skipped: tuple[str, ...]
    reasons: dict[str, str]  # why each was skipped
    problems: dict[str, str]  # the same in one line
    titles: dict[str, str]  # for people: each of the above, with a commit's subject
    runs: int
    warnings: tuple[str, ...]
    results: tuple[Result, ...]  # of the last suspect, diagnosed
