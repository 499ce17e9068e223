"""The results of one run, by case and environment."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from gm.result import Result
from gm.schema import Value


class GridColumn(Value, frozen=True, order=True):
    lane: str
    platform: str  # empty if no check got as far as probing it
    versions: str


class Row(Value, frozen=True):
    case: str
    cells: list[list[tuple[int, Result]]]  # by column: results, with their places in the run
    failed: bool


def grid(results: Sequence[Result]) -> tuple[list[GridColumn], list[Row]]:
    """Cases that failed come first."""
    placed = _columns(results)
    columns = sorted(set(placed))
    cells: dict[str, list[list[tuple[int, Result]]]] = {}
    for number, (result, column) in enumerate(zip(results, placed, strict=True)):
        cells.setdefault(result.case, [[] for _ in columns])[columns.index(column)].append((number, result))
    failed = {result.case for result in results if result.failed}
    return columns, sorted((Row(case, row, case in failed) for case, row in cells.items()), key=lambda r: not r.failed)


def _columns(results: Sequence[Result]) -> list[GridColumn]:
    """A result that did not run has no key. It goes with the others of its lane, if they share one environment."""
    own = [_column(result) for result in results]
    probed: dict[str, set[GridColumn]] = {}
    for column in (column for column in own if column.platform):
        probed.setdefault(column.lane, set()).add(column)
    sole = {lane: next(iter(found)) for lane, found in probed.items() if len(found) == 1}
    return [sole.get(column.lane, column) for column in own]


def _column(result: Result) -> GridColumn:
    """Libraries differ from case to case, so they are no part of a column."""
    key = result.key and msgspec.structs.replace(result.key, libraries={})
    return GridColumn(result.lane or "", key.machine if key else "", key.software if key else "")
