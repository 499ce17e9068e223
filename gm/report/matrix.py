"""What is stored, for the terminal: the case-by-environment matrix, and one case's choice of golden."""

from __future__ import annotations

from collections.abc import Sequence

from gm.fallback import Rule
from gm.key import PRECISIONS, Key
from gm.report.words import DIVERGENT, counted
from gm.result import Status
from gm.workflows.project.lane_status import Coverage
from gm.workflows.project.status import Listed, Overview, Shown

_RULES: dict[Rule, str] = {
    "the exact key": "it was recorded in this environment",
    "the same platform and precision": "this environment has none, and it has the same platform and precision",
    "the baseline's platform": "this environment has none, and it is the newest that suits on the baseline's platform",
    "the baseline": "this environment has none, and the baseline serves every environment",
}
_COVERAGE: dict[Coverage, str] = {
    "exact": "the lane has a golden of its own.",
    "fallback": "the lane is checked against the golden of another environment.",
    "divergent": "the lane's golden differs from the baseline on purpose.",
    "stale": "the lane's golden is older than the baseline, so it is not used.",
    "missing": "no golden serves the lane.",
    "unknown": "the lane claims no `torch`, `cuda` or `sm`, and has not run from this checkout.",
}
_FORM_WORDS: dict[Status | None, str] = {"pass": "pass", "fail": "fail", "error": "error", "unsupported": "skipped"}
_MAX_NAME_WIDTH = 60  # a longer name, such as a test's, gets a line of its own


def overview_lines(overview: Overview) -> list[str]:
    """Libraries differ from case to case, so a column is a platform with its torch, runtime and cuDNN."""
    columns = sorted({_column(golden.key) for case in overview.cases for golden in case.goldens})
    rows = [
        [case.case, *(_cell([g for g in case.goldens if _column(g.key) == column]) for column in columns)]
        for case in overview.cases
    ]
    titles = [["case", *(column[0] for column in columns)], *(["", *(column[i] for column in columns)] for i in (1, 2))]
    lines = (
        table([*(title for title in titles if any(title)), *rows]) if rows else ["No goldens yet. Run `gm regenerate`."]
    )
    lines += _lane_lines(overview) + _form_lines(overview)
    if any(golden.stale for case in overview.cases for golden in case.goldens):
        lines.append("stale: older than the baseline, so unused. Regenerate it in its environment, or run `gm prune`.")
    if any(golden.divergent and not golden.stale for case in overview.cases for golden in case.goldens):
        lines.append(f"{DIVERGENT}.")
    if overview.pending:
        lines.append(f"{counted(overview.pending, 'new result')} pending: see `gm review`")
    return lines + [f"{problem.golden}: {problem.message}" for problem in overview.problems]


def _lane_lines(overview: Overview) -> list[str]:
    cases = [case for case in overview.cases if case.lanes]
    if not cases:
        return []
    lines = ["", *table([["lane", *cases[0].lanes], *([case.case, *case.lanes.values()] for case in cases)])]
    words = {word for case in cases for word in case.lanes.values()}
    lines += [f"{word}: {meaning}" for word, meaning in _COVERAGE.items() if word in words]
    if "stale" in words:
        lines.append("To refresh what is stale: gm regenerate --all-lanes")
    return lines


def _form_lines(overview: Overview) -> list[str]:
    cases = [case for case in overview.cases if case.forms]
    forms = list(dict.fromkeys(form for case in cases for form in case.forms))
    rows = [[case.case, *(_FORM_WORDS.get(case.forms.get(form), "-") for form in forms)] for case in cases]
    return ["", *table([["form, when last checked here", *forms], *rows])] if cases else []


def shown_lines(shown: Shown) -> list[str]:
    lines = [shown.case, f"  key     {shown.key}"]
    for golden in (golden for golden in shown.goldens if golden.golden == shown.golden):
        lines += [
            f"  golden  {golden.golden}" + f" ({DIVERGENT})" * golden.divergent,
            f"  why     {_RULES[shown.rule] if shown.rule else ''}",
        ]
        lines.append(
            f"  made on {golden.key}" if golden.origin != "imported" else "  made on an unknown machine (imported)"
        )
        lines += [f"          {', '.join(f'{name} {value}' for name, value in shown.context.items())}"] * bool(
            shown.context
        )
        lines.append(f"  revision {golden.revision}" + (f": {golden.reason}" if golden.reason else ""))
        lines += [f"  holds   {output}" for output in shown.outputs]
    if shown.golden is None:
        lines.append("  golden  none applies")
    return lines + [f"  not     {golden.rpartition('/')[2]}: {reason}" for golden, reason in shown.passed_over.items()]


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    widths[0] = max(len(row[0]) for row in rows if len(row[0]) <= _MAX_NAME_WIDTH)
    lines = []
    for name, *cells in rows:
        lines += [name] * (len(name) > widths[0])
        padded = zip([name if len(name) <= widths[0] else "", *cells], widths, strict=True)
        lines.append("  ".join(cell.ljust(width) for cell, width in padded).rstrip())
    return lines


def _column(key: Key) -> tuple[str, str, str]:
    gpu = [
        f"{name} {version}" for name, version in key.versions.items() if name != "torch" and name not in key.libraries
    ]
    return key.machine, f"torch {key.torch}" if key.torch else "", ", ".join(gpu)


def _cell(goldens: Sequence[Listed]) -> str:
    ordered = sorted(goldens, key=lambda golden: (not golden.baseline, PRECISIONS.index(golden.key.precision)))
    return " ".join(dict.fromkeys(map(_word, ordered))) or "-"


def _word(golden: Listed) -> str:
    mark = ":stale" if golden.stale else ":divergent" if golden.divergent else ""
    return "baseline" if golden.baseline else golden.key.precision + mark
