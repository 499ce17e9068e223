"""The words of `gm bisect`."""

from __future__ import annotations

from gm.bisect.values import Bisection, RunReport
from gm.report.text import message


def run_line(run: RunReport) -> str:
    left = f"about {run.runs_left} runs left" if run.runs_left > 1 else "about 1 run left"
    return f"{run.verdict:<6}{run.title}{_because(run.reason)}  [{left}]"


def bisection_lines(found: Bisection) -> list[str]:
    *doubtful, bad = found.suspects
    lines = [f"last good: {found.titles[found.last_good]}"]
    if doubtful:
        lines.append(f"The first bad one is one of these {len(found.suspects)}, of which only the last could run:")
        lines += [f"  {found.titles[point]}{_because(found.problems[point])}" for point in doubtful]
        lines.append(f"  {found.titles[bad]}: fails")
    else:
        lines.append(f"first bad: {found.titles[bad]}")
    lines += [f"\n{message(result, advice=False)}" for result in found.results if result.status == "fail"]
    lines += ["", *(f"warning: {warning}" for warning in found.warnings)]
    return [*lines, f"{found.runs} runs, {len(found.skipped)} skipped"]


def _because(reason: str) -> str:
    return f": {reason}" if reason else ""
