"""What a review or a diff found, as plain text and as Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterator

from gm.names import output_name
from gm.report.text import Line, Role, describe, excess, name_of, printable
from gm.report.words import DIVERGENT, cause_in, place
from gm.result import UNBOUNDED, Difference
from gm.schema import BASELINE
from gm.workflows.history.changes import CaseChanges, Change, Changes, Distance

_OUTPUTS_SHOWN = 3  # for each comparison, so that a case with a few lanes fits a screen
_MARKDOWN_LENGTH = 60_000  # GitHub takes 65,536 characters in a comment
_ACTIONS = {"add": "new", "replace": "changed", "remove": "removed", "keep": "unchanged", "compare": "compared"}


def one_line(text: str) -> str:
    """A name or a reason must not pass for another line of the report."""
    return printable(text).replace("\n", "\\n")


def title(case: CaseChanges) -> str:
    old, new = case.old_revision, case.new_revision
    name = f"{case.case} (renamed from {case.renamed_from})" if case.renamed_from else case.case
    if old == new:
        return one_line(name)
    what = "a new case" if old is None else "removed" if new is None else f"revision {old} -> {new}"
    return one_line(f"{name}: {what}")


def case_lines(case: CaseChanges, *, full: bool = False) -> list[Line]:
    """The lines below the title. `full` adds every output with its worst element, and each candidate's source."""
    lines = []
    for change in case.changes:
        lines.append(Line(f"  {_ACTIONS[change.action]:<10}{_label(change)}", "golden"))
        lines += _facts(change, full)
    lines += [Line(f"  {name}: {text}", "warning") for name, text in _remarks(case)]
    lines += [Line(f"  needs: {_needs(case)}")] if case.needs else []
    return [Line(one_line(line.text), line.role) for line in lines]


def markdown(found: Changes, heading: str, nothing: str) -> list[str]:
    """Whatever a candidate or a pointer says is put in a code span, where no markup, link or mention works."""
    blocks = [
        [f"- **{result.status}** {_code(result.case)}: {_code(result.message or '')}"] for result in found.problems
    ]
    blocks += [["", *_case_markdown(case)] for case in found.cases]
    lines, room = [f"## {heading}", *([""] if found.problems else [])], _MARKDOWN_LENGTH
    for shown, block in enumerate(blocks):
        if (room := room - sum(len(line) + 1 for line in block)) < 0:
            return [*lines, "", f"And {len(blocks) - shown} more, which the command lists without `--markdown`."]
        lines += block
    return lines if blocks else [*lines, "", nothing]


def _case_markdown(case: CaseChanges) -> Iterator[str]:
    yield from (f"### {_code(title(case))}", "")
    if case.changes:
        yield "| Golden | Change | New vs old | New vs baseline | Old vs baseline | Why |"
        yield "|---|---|---|---|---|---|"
    for change in case.changes:
        gaps = (change.new_to_old, change.new_to_baseline, change.old_to_baseline)
        cells = [_code(_label(change)), _ACTIONS[change.action], *(_code(_worst(gap)) if gap else "" for gap in gaps)]
        cells.append(_code(change.reason or _cause(change)))
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
    remarks = [("allows more", f"{change.name}: {text}") for change in case.changes for text in change.widens]
    needs = [("needs", _needs(case))] if case.needs else []
    if remarks := [*remarks, *_remarks(case), *needs]:
        yield from ("", *(f"- **{name}** {_code(text)}" for name, text in remarks))


def _code(text: str) -> str:
    text = one_line(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else text and f"`{text}`"


def _label(change: Change) -> str:
    key = f"imported, {change.key.precision}" if change.key.is_imported else str(change.key)
    return key + " (baseline)" * (change.name == BASELINE) + f" ({DIVERGENT})" * change.divergent


def _cause(change: Change) -> str:
    where = place(change.step, change.phase, change.where)
    return cause_in(change.cause, [where]) if change.cause else where


def _needs(case: CaseChanges) -> str:
    choice = (
        f"--{case.open_choice}"
        if case.open_choice
        else "--supersede (the case changed) or --diverge (only this environment differs)"
    )
    return f"a reason, and {choice}" if case.needs == "choice" else "a reason"


def _facts(change: Change, full: bool) -> Iterator[Line]:
    old = change.new_to_old
    yield from _titled("reason", [change.reason or ""])
    yield from _titled("cause", [_cause(change)])
    yield from _titled("old golden", [old.against if old and old.against != change.name else ""])
    yield from _titled("new vs old", _gap_lines(old, full))
    yield from _titled("new vs baseline", _gap_lines(change.new_to_baseline, full))
    yield from _titled("old vs baseline", _gap_lines(change.old_to_baseline, full))
    yield from _titled("allows more", _first(list(change.widens), full), "warning")
    yield from _titled("environment", ["; ".join(change.environment)])
    yield from _titled("holds", list(change.outputs) if full or old is None else [])
    yield from _titled(
        "candidate", [change.candidate or "", (change.commit and f"at commit {change.commit}") or ""] * full
    )


def _titled(name: str, texts: list[str], role: Role = "plain") -> Iterator[Line]:
    """The name stands before the first text alone, and so does the role."""
    for index, text in enumerate(filter(None, texts)):
        yield Line(f"    {'':<17}{text}") if index else Line(f"    {name:<17}{text}", role)


def _first(lines: list[str], full: bool) -> list[str]:
    hidden = len(lines) - _OUTPUTS_SHOWN
    return lines if full or hidden <= 1 else [*lines[:_OUTPUTS_SHOWN], f"and {hidden} more"]


def _gap_lines(gap: Distance | None, full: bool) -> list[str]:
    if gap is None:
        return []
    if full:
        return [*(describe(d) if d.failed else _distance(d) for d in gap.outputs), *gap.unjudged]
    if gap.agrees:
        return [_worst(gap)]
    return _first([*(_distance(difference) for difference in gap.outputs if difference.failed), *gap.unjudged], full)


def _worst(gap: Distance) -> str:
    failed = [difference for difference in gap.outputs if difference.failed]
    if failed or gap.unjudged:
        others = len(failed) + len(gap.unjudged) - 1
        return (_distance(failed[0]) if failed else gap.unjudged[0]) + f", and {others} more" * bool(others)
    return f"agrees; {_distance(gap.outputs[0])}" if gap.outputs and gap.outputs[0].ratio else "the same"


def _distance(difference: Difference) -> str:
    if not difference.ratio:
        return f"{output_name(difference.path)}: the same"
    if difference.error is None or difference.ratio >= UNBOUNDED:
        return describe(difference)
    return f"{name_of(difference)}: error {difference.error:.2g} ({excess(difference)})"


def _remarks(case: CaseChanges) -> Iterator[tuple[str, str]]:
    if case.stale:
        yield "left stale (unused until recorded again)", ", ".join(case.stale)
    if case.missing_lanes:
        yield "lanes still missing", ", ".join(case.missing_lanes)
    yield from (("note", note) for note in case.notes)
