"""A case's history, for the terminal."""

from __future__ import annotations

from gm.report.changes import one_line
from gm.report.words import DIVERGENT, counted
from gm.store.git import SHORT_COMMIT
from gm.workflows.history.log import Log, Logged, Step
from gm.workflows.history.move import Moved

_ACTIONS = {"add": "added", "replace": "replaced", "supersede": "superseded", "remove": "removed", "rename": "renamed"}


def log_lines(log: Log) -> list[str]:
    is_one_case = len({golden.case for step in log.commits for golden in step.goldens}) == 1
    lines = []
    for step in log.commits:
        lines += ["", _heading(step)]
        for golden in step.goldens:
            lines.append(f"  {_ACTIONS.get(golden.action, golden.action):<12}{_golden(golden, is_one_case)}")
            lines += [f"  {'':<12}reason: {golden.reason}"] * bool(golden.reason)
    shallow = ["", "This clone is shallow. `git fetch --unshallow` brings the older commits."] * log.shallow
    return [one_line(line) for line in (*lines[1:], *shallow)]


def move_lines(moved: Moved) -> list[str]:
    lines = [
        f"renamed   {each.old} -> {each.new} ({counted(len(each.goldens), 'golden')}"
        + (f", {counted(len(each.candidates), 'candidate')})" if each.candidates else ")")
        for each in moved.renamed
    ]
    last = "Check them with `gm verify`, then commit goldens/." if lines else "They have the new name already."
    return [*map(one_line, lines), last]


def _heading(step: Step) -> str:
    if step.commit is None:
        return "not committed"
    return f"{step.commit[:SHORT_COMMIT]}  {(step.date or '').partition('T')[0]}  {step.author}: {step.subject}"


def _golden(golden: Logged, is_one_case: bool) -> str:
    case = f"{golden.renamed_from} -> {golden.case}" if golden.renamed_from else golden.case
    name = golden.name if is_one_case and not golden.renamed_from else f"{case}: {golden.name}"
    return ", ".join(
        filter(None, [name, golden.revision and f"revision {golden.revision}", DIVERGENT * golden.divergent])
    )
