"""Failures grouped by what they share, so that one change reads as one finding however many checks it fails."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gm.report import commands
from gm.report.text import Line, printable
from gm.report.words import cause_in, counted, place
from gm.result import Result

_WITHOUT_CAUSE = {"fail": "no golden of this environment", "missing": "no golden"}
_CASES_NAMED = 6  # about a line of them
_CASES_IN_A_COMMAND = 30  # beyond that, it is easier to review them all and skip some


@dataclass(frozen=True)
class Finding:
    title: str
    results: tuple[Result, ...]

    @property
    def cases(self) -> list[str]:
        return list(dict.fromkeys(result.case for result in self.results))

    @property
    def extent(self) -> str:
        """Such as `4 checks in 2 cases`."""
        checks, cases = len(self.results), len(self.cases)
        return counted(checks, "check") + f" in {counted(cases, 'case')}" * (cases < checks)

    @property
    def command(self) -> str | None:
        """What shows the candidates that these failures left."""
        cases = list(dict.fromkeys(result.case for result in self.results if result.candidates))
        if not cases or any(result.renamed_from for result in self.results):
            return None
        return commands.review(cases if len(cases) <= _CASES_IN_A_COMMAND else [])


def title_of(result: Result) -> str:
    """What the failures of a finding share: their cause, a run's phase, and the class of the module at fault."""
    if result.unchecked:
        return f"not checked: {result.message}"
    if result.status == "error":
        return f"could not run: {result.in_one_line}"
    if result.cause is None and result.differences:
        return "not diagnosed"
    if result.cause is None:
        return "renamed" if result.renamed_from else _WITHOUT_CAUSE.get(result.status, result.status)
    found = result.diagnosis
    if found and found.first in ("batch", "learning rate", "evaluation"):  # no module is to blame
        return cause_in(result.cause, [result.form, found.first])
    culprit = (found.module_class, found.operator or found.switch) if found else ()
    places = [result.form, place(None, result.phase, None), *culprit]
    return "refused: " * (result.status == "refused") + cause_in(result.cause, places)


def findings(results: Sequence[Result]) -> list[Finding]:
    """The largest comes first."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        if result.failed:
            groups.setdefault(title_of(result), []).append(result)
    return sorted((Finding(title, tuple(own)) for title, own in groups.items()), key=lambda each: -len(each.results))


def heading(found: Sequence[Finding]) -> str:
    return f"{counted(sum(len(each.results) for each in found), 'failure')}, grouped by cause"


def finding_lines(results: Sequence[Result]) -> list[Line]:
    found = findings(results)
    lines = [Line(f"{heading(found)}:")]
    for number, finding in enumerate(found, 1):
        cases = finding.cases
        more = f" and {len(cases) - _CASES_NAMED} more" * (len(cases) > _CASES_NAMED)
        lines.append(Line(f"{number}. {finding.title} ({finding.extent})", "finding"))
        lines.append(Line(f"   {', '.join(cases[:_CASES_NAMED])}{more}"))
        if finding.command:
            lines.append(Line(f"   to see what changed, and accept it if it is meant: {finding.command}"))
    return [Line(printable(line.text), line.role) for line in lines]
