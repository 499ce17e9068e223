"""The command that searches commits or releases."""

from __future__ import annotations

from typing import Annotated

import typer

from gm.cli.shared import Case, Device, Forms, Json, Precisions, emit, forms_of, open_store, precisions_of
from gm.cli.stopping import stoppable
from gm.errors import UsageError


def bisect(
    case: Case,
    good: Annotated[str, typer.Option(metavar="REV", help="A commit, or with --package a release, that passes.")],
    bad: Annotated[str | None, typer.Option(metavar="REV", help="One that fails. Default for commits: HEAD.")] = None,
    package: Annotated[
        str | None, typer.Option(metavar="NAME", help="Search this package's releases, and not commits.")
    ] = None,
    device: Device = None,
    precisions: Precisions = None,
    forms: Forms = None,
    lane: Annotated[
        str | None, typer.Option(metavar="NAME", help="In this lane, which must be on this machine.")
    ] = None,
    timeout: Annotated[float | None, typer.Option(metavar="MINUTES", help="Skip where a case takes longer.")] = None,
    as_json: Json = False,
) -> None:
    """Find the first commit, or the first release of a package, that fails a case's golden."""
    from gm.bisect.commits import bisect_commits
    from gm.bisect.releases import bisect_releases
    from gm.bisect.values import BisectListener, Question
    from gm.report.bisect import bisection_lines, run_line
    from gm.report.terminal import say
    from gm.workflows.request import Request

    if package is not None and bad is None:
        raise UsageError("With --package, give --bad too: a release that fails.")
    if timeout is not None and not timeout > 0:
        raise UsageError("--timeout takes a number above 0.")
    request = Request(
        cases=(case,), device=device, precisions=precisions_of(precisions), forms=forms_of(forms), timeout=timeout
    )
    store, question = open_store(), Question(request, good, "HEAD" if bad is None else bad, lane)
    listener = BisectListener(lambda text: say(text, error=True), lambda run: say(run_line(run), error=True))
    with stoppable():
        if package is None:
            found = bisect_commits(store, question, listener)
        else:
            found = bisect_releases(store, package, question, listener)
    emit(found, as_json, lambda: bisection_lines(found), int(found.first_bad is None))


COMMANDS = (bisect,)
