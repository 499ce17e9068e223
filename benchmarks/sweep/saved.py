"""A run's verdicts, causes, places and limits as sorted tables, which are small enough to commit."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from . import rows
from .rows import Row

FOLDER = Path(__file__).with_name("saved")
_LIMITS = "limits.tsv"
_PLANTED = "="  # stands for the planted module, which would be most of the file


class RunKey(NamedTuple):
    label: str
    architecture: str
    setting: str
    kind: str
    change: str


class Verdict(NamedTuple):
    status: str
    cause: str
    where: str
    operator: str
    sees: str

    @classmethod
    def of(cls, row: Row) -> "Verdict":
        where = _PLANTED if row.planted and row.where == row.planted else row.where
        sees = "" if row.sees is None else f"{row.sees:.2g}"
        return cls(row.status, row.cause or "", where or "", row.operator or "", sees)

    def put_in(self, row: Row) -> Row:
        """The same run with this verdict."""
        return msgspec.structs.replace(
            row,
            status=self.status,
            cause=self.cause or None,
            where=row.planted if self.where == _PLANTED else self.where or None,
            operator=self.operator or None,
            sees=float(self.sees) if self.sees else None,
        )


class LimitKey(NamedTuple):
    case: str
    precision: str  # or `reference`
    output: str


class Limit(NamedTuple):
    rtol: float
    atol: float


def runs_in(folder: Path) -> dict[RunKey, Row]:
    """The rows that have a verdict of gm's."""
    return {
        RunKey(label, row.architecture, row.setting, row.kind, row.change): row
        for label, found in rows.sweeps_in(folder).items()
        for row in found
        if row.status not in ("skipped", "cut off")
    }


def limits_in(folder: Path) -> dict[LimitKey, Limit]:
    from . import driver  # imports torch, which `report` does without

    return {
        LimitKey(case, precision, output): Limit(float(f"{rtol:.2g}"), float(f"{atol:.2g}"))
        for case, precision, output, rtol, atol in driver.limits(folder)
    }


def save(folder: Path, saved: Path) -> None:
    """Replaces the saved sweeps whose labels `folder` has, and the limits if it has goldens."""
    runs = runs_in(folder)
    for label in {key.label for key in runs}:
        lines = ((*key[1:], *Verdict.of(row)) for key, row in runs.items() if key.label == label)
        _write(saved / f"check-{label}.tsv", (*RunKey._fields[1:], *Verdict._fields), lines)
    if limits := limits_in(folder):
        _write(saved / _LIMITS, (*LimitKey._fields, *Limit._fields), ((*key, *each) for key, each in limits.items()))


def saved_verdicts(saved: Path) -> dict[RunKey, Verdict]:
    width = len(RunKey._fields) - 1
    return {
        RunKey(path.stem.removeprefix("check-"), *line[:width]): Verdict(*line[width:])
        for path in saved.glob("check-*.tsv")
        for line in _read(path)
    }


def saved_limits(saved: Path) -> dict[LimitKey, Limit]:
    lines = _read(saved / _LIMITS) if (saved / _LIMITS).exists() else ()
    return {LimitKey(*key): Limit(float(rtol), float(atol)) for *key, rtol, atol in lines}


def _write(path: Path, heads: Sequence[str], lines: Iterable[tuple]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter="\t", lineterminator="\n").writerows([heads, *sorted(lines)])


def _read(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file, delimiter="\t"))[1:]
