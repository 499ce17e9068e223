"""The report files that a run of checks can leave."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from gm.result import Result
    from gm.store.store import Store
    from gm.workflows.plots import Plots

Html = Annotated[
    Path | None,
    typer.Option("--html", metavar="FILE", readable=False, help="Also write a self-contained page, with plots."),
]
Junit = Annotated[Path | None, typer.Option("--junit", metavar="FILE", readable=False, help="Also write JUnit XML.")]


def write_reports(store: Store | None, results: Sequence[Result], html: Path | None, junit: Path | None) -> None:
    """Never raises, and prints only to standard error: a report must not change the verdict or spoil the JSON.

    Without a `store` the page has no plots, which a run that is being stopped has no time for.
    """
    if junit is not None:
        from gm.report.junit import junit_xml

        _write("--junit", junit, lambda: junit_xml(results))
    if html is not None:
        _write("--html", html, lambda: _page(store, results))


def _page(store: Store | None, results: Sequence[Result]) -> bytes:
    from gm.report.html import html_page

    return html_page(results, lambda result: _plots(store, result))


def _plots(store: Store | None, result: Result) -> Plots:
    """torch is imported only if something failed, and one failure's plots cannot cost the page."""
    from gm.workflows.plots import Plots

    if store is None:
        return Plots(absent="The run was stopped.")
    try:
        from gm.workflows.plotting import plots_of

        return plots_of(store, result)
    except Exception as error:
        return Plots(absent=f"They could not be made: {type(error).__name__}: {error}")


def _write(flag: str, path: Path, render: Callable[[], bytes]) -> None:
    from gm.report.terminal import say

    try:
        data = render()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)  # not by renaming, which would replace a link or a pipe
    except Exception as error:
        advice = f"Give {flag} another path." if isinstance(error, OSError) else "Please report this bug in gm."
        problem = f"{type(error).__name__}: {error}"
        say(f"warning: {path} was not written ({problem}). {advice} The verdict stands.", style="yellow", error=True)
