"""Results in colour, and progress while they are made."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.text import Text

from gm.report.text import Line, details, headline, printable, tally
from gm.result import Result

_COLOURS = {"pass": "green", "written": "green", "unchanged": "dim", "unsupported": "dim", "pending": "yellow"}
_LINE_STYLES = {"golden": "cyan", "warning": "yellow", "next": "bold"}
_STATUS_WIDTH = 10
_UNSUPPORTED_LISTED = 3  # more than this many with one reason become one line


def say(text: str | Text = "", *, style: str | None = None, error: bool = False) -> None:
    """Print text as it is: no markup, and no wrapping that would break a command in two."""
    line = Text(printable(text), style=style or "") if isinstance(text, str) else text
    Console(stderr=error, soft_wrap=True, highlight=False).print(line)


def say_line(line: Line, indent: str = "") -> None:
    say(indent + line.text, style=_LINE_STYLES.get(line.role))


def print_results(results: Sequence[Result], *, full: bool = False, sources: Sequence[str] = ()) -> None:
    """Failures come last, where they are still on the screen."""
    skipped: dict[str | None, list[Result]] = {}
    for result in sorted(results, key=lambda result: result.failed):
        if result.status == "unsupported":
            skipped.setdefault(result.message, []).append(result)
        else:
            print_result(result, full=full, sources=sources)
    for reason, group in skipped.items():
        lines = (
            [headline(r) for r in group] if len(group) <= _UNSUPPORTED_LISTED else [f"{len(group)} checks: {reason}"]
        )
        for line in lines:
            say(f"{'not run':<{_STATUS_WIDTH}}{line}", style="dim")
    say(tally(results), style="bold red" if any(result.failed for result in results) else "bold")


def print_result(result: Result, *, full: bool = False, advice: bool = True, sources: Sequence[str] = ()) -> None:
    word = result.status.upper() if result.failed else result.status
    if result.failed:
        say()
    say(Text.assemble((f"{word:<{_STATUS_WIDTH}}", _COLOURS.get(result.status, "bold red")), headline(result)))
    for line in details(result, full=full, advice=advice, sources=sources):
        say_line(line, indent="  ")


@contextlib.contextmanager
def progress() -> Iterator[Callable[[int, int, str], None]]:
    """A bar at a terminal, and one line per step in a log. Both go to standard error."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda done, total, name: say(f"[{done + 1}/{total}] {name}", error=True) if total > 1 else None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("loading cases", total=None)
        yield lambda done, total, name: bar.update(task, completed=done, total=total, description=printable(name))
