"""Results in colour, and progress while they are made."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.text import Text

from gm.activity import Observer, ProgressLog, observed_by
from gm.progress import Stage
from gm.report.findings import finding_lines, title_of
from gm.report.text import Line, describe, details, headline, printable, tally, title_of_check
from gm.result import Result

_COLOURS = {"pass": "green", "written": "green", "unchanged": "dim", "unsupported": "dim", "pending": "yellow"}
_LINE_STYLES = {"golden": "cyan", "warning": "yellow", "next": "bold", "finding": "bold red"}
_STATUS_WIDTH = 10
_SKIPS_LISTED = 3  # more than this many with one reason become one line


def say(text: str | Text = "", *, style: str | None = None, error: bool = False) -> None:
    """Print text as it is: no markup, and no wrapping that would break a command in two."""
    line = Text(printable(text), style=style or "") if isinstance(text, str) else text
    Console(stderr=error, soft_wrap=True, highlight=False).print(line)


def say_line(line: Line, indent: str = "") -> None:
    say(indent + line.text, style=_LINE_STYLES.get(line.role))


def print_results(results: Sequence[Result], *, full: bool = False, sources: Sequence[str] = ()) -> None:
    """Failures come last, where they are still on the screen."""
    for result in sorted(results, key=lambda result: result.failed):
        if result.status != "unsupported":
            print_result(result, full=full, sources=sources)
    _print_skipped(results)
    _print_tally(results)


class Ticker:
    """Prints results as they are found, and then sums them up. Only the first failure of a finding is given in full."""

    def __init__(self) -> None:
        self._firsts: dict[str, Result] = {}  # by the title of their finding
        self._last: Result | None = None

    def show(self, result: Result) -> None:
        if result.status == "unsupported":
            return
        is_diagnosed = (
            result.status == "fail" and result.diagnosis is not None and result.diagnosis.module_class is not None
        )
        is_diagnosed &= result.step is None  # unrelated faults of runs first show in the same layer
        first = self._firsts.setdefault(title_of(result), result) if is_diagnosed else result
        if first is result:
            if self._last is not None and self._last.failed and not result.failed:
                say()
            print_result(result)
        else:
            say(_headline(result))
            say(f"  {'; '.join([*map(describe, result.differences[:1]), f'fails like {title_of_check(first)}'])}")
            for warning in result.warnings:
                say_line(Line(f"warning: {warning}", "warning"), indent="  ")
        self._last = result

    def sum_up(self, results: Sequence[Result]) -> None:
        """A lone failure that is still on the screen needs no summary."""
        _print_skipped(results)
        failures = [result for result in results if result.failed]
        if failures and failures != [self._last]:
            say()
            for line in finding_lines(results):
                say_line(line)
        _print_tally(results)


def print_failure_aside(result: Result) -> None:
    """One line on standard error, for a run whose own output comes at its end."""
    if result.failed:
        say(_headline(result), error=True)


def print_result(result: Result, *, full: bool = False, advice: bool = True, sources: Sequence[str] = ()) -> None:
    if result.failed:
        say()
    say(_headline(result))
    for line in details(result, full=full, advice=advice, sources=sources):
        say_line(line, indent="  ")


@contextlib.contextmanager
def progress() -> Iterator[Callable[[int, int, str], None]]:
    """A bar at a terminal, and in a log one line for each case, and more for a slow one. Both go to standard error.

    rich keeps the bar below what is printed meanwhile, by sending standard output through its own stream.
    """
    console = Console(stderr=True)
    if not console.is_terminal:
        with observed_by(ProgressLog(lambda line: say(line, error=True))):
            yield lambda done, total, name: say(f"[{done + 1}/{total}] {name}", error=True) if total > 1 else None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty())
    task = bar.add_task("")

    def advance(done: int, total: int, name: str) -> None:
        bar.update(task, completed=done, total=total, description=printable(name))
        bar.start()  # not sooner, or it would draw over ssh's questions

    class Describer(Observer):
        def sees(self, name: str | None, stage: Stage) -> None:
            bar.update(task, description=printable(": ".join(filter(None, [name, stage.text()]))))

    try:
        with observed_by(Describer()):
            yield advance
    finally:
        bar.stop()


def _headline(result: Result) -> Text:
    word = result.status.upper() if result.failed else result.status
    return Text.assemble((f"{word:<{_STATUS_WIDTH}}", _COLOURS.get(result.status, "bold red")), headline(result))


def _print_skipped(results: Sequence[Result]) -> None:
    skipped: dict[str | None, list[Result]] = {}
    for result in results:
        if result.status == "unsupported":
            skipped.setdefault(result.message, []).append(result)
    for reason, group in skipped.items():
        for line in map(headline, group) if len(group) <= _SKIPS_LISTED else [f"{len(group)} checks: {reason}"]:
            say(f"{'skipped':<{_STATUS_WIDTH}}{line}", style="dim")
    if any(result.unchecked in ("no case", "no check") and not result.failed for result in results):
        say("`gm mv` gives the goldens of a renamed case its new name, and `gm prune` removes others.", style="dim")


def _print_tally(results: Sequence[Result]) -> None:
    say(tally(results), style="bold red" if any(result.failed for result in results) else "bold")
