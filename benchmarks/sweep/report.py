"""The sweep's scores, as Markdown."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from . import rows
from .rows import SETTINGS, Row
from .scoring import is_alarm, is_caught, is_judged, is_placed, is_sized, should_fail, should_pass


def report(folder: Path, most_listed: int) -> Iterator[str]:
    sweeps = rows.sweeps_in(folder)
    by_setting = {
        (label, setting): own
        for label, found in sweeps.items()
        for setting in SETTINGS
        if (own := [row for row in found if row.setting == setting])
    }
    yield from _table("By setting", ("Sweep", "Setting"), by_setting, _SETTING_COLUMNS)
    yield from _table("By change", ("Sweep", "Change"), _by_change(sweeps), _CHANGE_COLUMNS)
    for title, is_listed in _LISTS.items():
        lines = [line for label, found in sweeps.items() for line in _lines(label, filter(is_listed, found))]
        if lines:
            yield from (f"## {title}", "", *lines[:most_listed])
            yield from (f"- and {len(lines) - most_listed} more", "") if len(lines) > most_listed else ("",)


def _is_tie(row: Row) -> bool:
    return row.status == "pass" and any(re.search(r"\b(ties?|tied|tipped)\b", text) for text in row.warnings)


def _share(among: Callable[[Row], bool], counts: Callable[[Row], bool], kind: str | None = None):
    def cell(found: Sequence[Row]) -> str:
        flags = [counts(row) for row in found if among(row) and kind in (None, row.kind)]
        return f"{sum(flags)} of {len(flags)} ({sum(flags) / len(flags):.1%})" if flags else ""

    return cell


def _count(counts: Callable[[Row], bool]):
    return lambda found: str(len({row.architecture for row in found if counts(row)}))


def _median(figure: Callable[[Row], float | None]):
    def cell(found: Sequence[Row]) -> str:
        figures = [value for row in found if is_judged(row) and (value := figure(row))]
        return f"{statistics.median(figures):.2g}" if figures else ""

    return cell


_SETTING_COLUMNS = {
    "Architectures": _count(lambda row: row.status != "skipped"),
    "Refused": _count(lambda row: row.status == "refused"),
    "False alarms": _share(should_pass, is_alarm, "healthy"),
    "On refactors": _share(should_pass, is_alarm, "refactor"),
    "Ties": lambda found: str(sum(_is_tie(row) for row in found if should_pass(row))),
    "Faults caught": _share(should_fail, is_caught, "fault"),
    "Right module": _share(is_caught, is_placed, "fault"),
    "Kernels caught": _share(should_fail, is_caught, "kernel"),
    "Module or operator": _share(is_caught, is_placed, "kernel"),
    "Branch faults caught": _share(should_fail, is_caught, "branch"),
    "In their module": _share(is_caught, is_placed, "branch"),
    "FP8 faults caught": _share(should_fail, is_caught, "fp8"),
    "In their layer": _share(is_caught, is_placed, "fp8"),
    "Median `sees`": _median(lambda row: row.sees if row.kind == "healthy" else None),
    "Median seconds": _median(lambda row: row.seconds),
}
_CHANGE_COLUMNS = {
    "False alarms": _share(should_pass, is_alarm),
    "Caught": _share(should_fail, is_caught),
    "Right place": _share(is_caught, is_placed),
    "Median size": _median(lambda row: row.size if is_sized(row) else None),
}
_LISTS = {
    "False alarms": is_alarm,
    "Misses": lambda row: should_fail(row) and not is_caught(row),
    "Wrong places": lambda row: is_caught(row) and not is_placed(row),
    "Refusals": lambda row: row.status == "refused" and row.kind == "healthy",
    "Ties": lambda row: should_pass(row) and _is_tie(row),
    "Other errors": lambda row: row.status == "error" and not should_pass(row) and not should_fail(row),
    "Skipped": lambda row: row.status == "skipped",
    "Cut off": lambda row: row.status == "cut off",
}


def _by_change(sweeps: dict[str, list[Row]]) -> dict[tuple[str, str], list[Row]]:
    groups = defaultdict(list)
    for label, found in sweeps.items():
        for row in sorted((row for row in found if row.change), key=lambda row: (row.kind, row.change)):
            groups[label, row.change].append(row)
    return groups


def _table(title: str, heads: Sequence[str], groups: dict, columns: dict) -> Iterator[str]:
    yield from (f"## {title}", "", f"| {' | '.join([*heads, *columns])} |", "|---" * (len(heads) + len(columns)) + "|")
    for key, found in groups.items():
        yield f"| {' | '.join([*key, *(cell(found) for cell in columns.values())])} |"
    yield ""


def _lines(label: str, found: Iterable[Row]) -> Iterator[str]:
    """Settings that have the same to say share a line."""
    settings = defaultdict(list)
    for row in sorted(found, key=lambda row: (row.architecture, row.change)):
        settings[" ".join(filter(None, (row.architecture, row.change))), _detail(row)].append(row.setting)
    for (run, detail), own in settings.items():
        yield f"- {label} `{run}` {', '.join(own)}".rstrip() + f": {detail}"


def _detail(row: Row) -> str:
    worst = row.worst and f"{row.worst['path']} at {row.worst['ratio']:.3g} times its limit"
    parts = (
        " ".join(filter(None, (row.status, row.cause and f"as {row.cause}", row.where and f"in `{row.where}`"))),
        row.operator and f"operator `{row.operator}`",
        row.planted and f"planted in `{row.planted}`",
        is_sized(row) and f"size {row.size:.1e}",
        row.checks and f"checks {'+'.join(row.checks)}",
        row.sees and f"sees {row.sees:.1e}",
        worst,
        row.summary,
        row.message and row.message.strip().splitlines()[-1],
        *row.warnings,
    )
    return "; ".join(" ".join(part.split()).rstrip(".") for part in parts if part)
