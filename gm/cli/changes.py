"""Printing what a review or a diff found."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from gm.cli.shared import emit
from gm.errors import UsageError

if TYPE_CHECKING:
    from gm.workflows.history.changes import CaseChanges, Changes

Markdown = Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request or a job summary.")]


def require_one_format(as_json: bool, as_markdown: bool) -> None:
    if as_json and as_markdown:
        raise UsageError("Give --json or --markdown, not both.")


def emit_changes(
    found: Changes, as_json: bool, as_markdown: bool, *, heading: str, nothing: str, then: str = ""
) -> NoReturn:
    """A difference is no failure. The exit code is 1 only if something was refused or could not be read."""
    from gm.report.changes import markdown
    from gm.report.terminal import print_result, say

    code = int(bool(found.problems))
    if as_json or as_markdown:
        emit(found, as_json, lambda: markdown(found, heading, nothing), code)
    for index, case in enumerate(found.cases):
        if index:
            say()
        print_case(case)
    for problem in found.problems:
        print_result(problem)
    if found.cases and then:
        say(f"\n{then}", style="bold")
    elif not found.cases and not found.problems:
        say(nothing)
    raise typer.Exit(code)


def print_case(case: CaseChanges, *, full: bool = False, prefix: str = "") -> None:
    from gm.report.changes import case_lines, title
    from gm.report.terminal import say, say_line

    say(prefix + title(case), style="bold")
    for line in case_lines(case, full=full):
        say_line(line)
