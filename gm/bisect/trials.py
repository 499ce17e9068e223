"""The runs of one bisection: both ends, the points between them, and the diagnosis of the first bad one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from gm.bisect.search import Boundary, Verdict
from gm.bisect.values import Bisection, BisectListener, RunReport
from gm.errors import UsageError
from gm.key import Precision
from gm.result import ErrorText, Result

_Check = tuple[str, Precision | None, str | None]  # a case, at a precision, in a form
_NOT_MADE = "It does not make this check: the case, its test, its precision or its form is absent there."


class CannotRun(Exception):
    """A point cannot be set up, and is skipped."""


class History(Protocol):
    """Commits, or the releases of a package."""

    def title(self, point: str) -> str: ...

    def check(self, point: str, *, diagnose: bool) -> list[Result]:
        """Check the case against the pinned golden. Raises `CannotRun`."""

    def first_name(self, case: str) -> str:
        """The name that a case has at the good end."""


@dataclass
class Trials:
    history: History
    listener: BisectListener
    runs: int = 0
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    obstacles: dict[str, ErrorText] = field(default_factory=dict)
    _checks: set[_Check] = field(default_factory=set)  # those that pass at the good end and fail at the bad end

    def check_good(self, good: str, suspects: int, hint: str) -> list[Result]:
        """`hint` is the next step if it fails."""
        results = self._run(good)
        if failed := _having("fail", results):
            raise UsageError(f"--good is not good: {self.history.title(good)} fails {_named(failed)}. {hint}")
        if not (passed := _having("pass", results)):
            raise self._unusable("--good", good, results)
        self._checks = set(map(self._check_of, passed))
        self._note(good, "good", results, 1 + _runs_for(suspects))
        return results

    def check_bad(self, bad: str, suspects: int, hint: str) -> None:
        """`hint` is the next step if it passes."""
        results = self._run(bad)
        verdict = self._verdict(results)
        if verdict == "skip":
            raise self._unusable("--bad", bad, results)
        if verdict == "good":
            if others := _having("fail", results):
                hint = f"It fails only {_named(others)}, which --good does not check. Give a later --good."
            raise UsageError(f"--bad is not bad: {self.history.title(bad)} passes the golden of --good. {hint}")
        self._checks &= set(map(self._check_of, _having("fail", results)))
        self._note(bad, "bad", results, _runs_for(suspects))

    def judge(self, point: str, suspects: int) -> Verdict:
        if point not in self.verdicts:
            results = self._run(point)
            verdict = self._verdict(results)
            self._note(point, verdict, results, _runs_for(suspects if verdict == "skip" else math.ceil(suspects / 2)))
        return self.verdicts[point]

    def conclude(self, boundary: Boundary, warnings: Iterable[str]) -> Bisection:
        """The run that diagnoses is also a second opinion: a search over a check that comes and goes means nothing."""
        *doubtful, bad = boundary.suspects
        self.listener.tell(f"diagnosing {self.history.title(bad)}")
        results = self._run(bad, diagnose=True)
        if self._verdict(results) != "bad":
            raise UsageError(
                f"{self.history.title(bad)} failed once, and not when it ran again, so the search cannot be trusted. "
                "Make the case repeatable: `gm diagnose` says what varies."
            )
        named = [boundary.last_good, *boundary.suspects, *self.obstacles]
        return Bisection(
            first_bad=None if doubtful else bad,
            last_good=boundary.last_good,
            suspects=boundary.suspects,
            skipped=tuple(self.obstacles),
            reasons={point: each.message for point, each in self.obstacles.items()},
            problems={point: each.problem or each.message for point, each in self.obstacles.items()},
            titles={point: self.history.title(point) for point in named},
            runs=self.runs,
            warnings=tuple(warnings),
            results=tuple(results),
        )

    def _run(self, point: str, *, diagnose: bool = False) -> list[Result]:
        self.runs += 1
        try:
            return self.history.check(point, diagnose=diagnose)
        except CannotRun as error:
            return [Result(case=point, precision=None, status="error", message=str(error))]

    def _verdict(self, results: Sequence[Result]) -> Verdict:
        """A point is good only if every check that matters ran there."""
        if self._checks & set(map(self._check_of, _having("fail", results))):
            return "bad"
        return "good" if self._checks <= set(map(self._check_of, _having("pass", results))) else "skip"

    def _check_of(self, result: Result) -> _Check:
        return self.history.first_name(result.case), result.precision, result.form

    def _note(self, point: str, verdict: Verdict, results: Sequence[Result], runs_left: int) -> None:
        self.verdicts[point] = verdict
        problem = None
        if verdict == "skip":
            self.obstacles[point] = _obstacle(results)
            problem = self.obstacles[point].problem
        self.listener.ran(RunReport(self.history.title(point), verdict, problem or "", runs_left))

    def _unusable(self, flag: str, point: str, results: Sequence[Result]) -> UsageError:
        title = self.history.title(point)
        return UsageError(f"The case cannot run at {flag}, {title}. Give another {flag}.\n{_obstacle(results).message}")


def _runs_for(suspects: int) -> int:
    """The halvings, and the diagnosis."""
    return math.ceil(math.log2(max(suspects, 1))) + 1


def _having(status: str, results: Sequence[Result]) -> list[Result]:
    return [result for result in results if result.status == status]


def _named(results: Sequence[Result]) -> str:
    return ", ".join(f"{r.case} ({', '.join(filter(None, [r.precision, r.form]))})" for r in results)


def _obstacle(results: Sequence[Result]) -> ErrorText:
    unfinished = sorted((r for r in results if r.status not in ("pass", "fail")), key=lambda r: not r.failed)
    return next((ErrorText(r.message, r.in_one_line) for r in unfinished if r.message), ErrorText(_NOT_MADE, _NOT_MADE))
