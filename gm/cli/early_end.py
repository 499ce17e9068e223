"""Reporting for a command whose process ended before the command had finished."""

from __future__ import annotations

import os
from pathlib import Path

import msgspec
from rich.console import Console

from gm.cli.journal import Account
from gm.cli.reports import write_reports
from gm.cli.shared import print_json
from gm.lanes.portable.processes import describe_exit
from gm.report.terminal import say
from gm.result import Result


def report_early_end(account: Account, code: int) -> None:
    """Every report gets an error, so that none reads as a pass, and none is left from an earlier run."""
    message = f"The process {describe_exit(code)} {_when(account)}. The rest was not done. {_next_step(account)}"
    results = [msgspec.json.decode(result, type=Result) for result in account.results]
    results.append(Result(case=account.running or "gm", precision=None, status="error", message=message))
    asked = account.asked
    write_reports(None, results, _path(asked.html), _path(asked.junit))
    if asked.as_json:
        print_json({"results": results, "error": message})
    if (console := Console(stderr=True)).is_terminal:  # the progress bar was not taken down
        console.show_cursor()
        console.line()
    say(f"error: {message}", style="red", error=True)


def _when(account: Account) -> str:
    if account.running:
        return f"while it ran {account.running}"
    return f"after it had run {account.last}" if account.last else "before the command had finished"


def _next_step(account: Account) -> str:
    if account.last is None:
        return "Run the same command again."
    if account.last.endswith(".py"):
        return "Mend the file, and run the same command again."
    return "Mend the case. To check the others meanwhile: gm verify --jobs 1"


def _path(name: bytes | None) -> Path | None:
    return None if name is None else Path(os.fsdecode(name))
