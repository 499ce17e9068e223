"""How a run differs from the saved one, in its verdicts, causes, places and limits."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from .rows import Row
from .saved import Limit, limits_in, runs_in, saved_limits, saved_verdicts
from .scoring import is_explained, is_faulty, is_placed, is_sound

Direction = Literal["worse", "better", "neither"]
_FACTOR = 2  # limits are measured from a few samples of noise, so smaller moves say little


@dataclass(frozen=True)
class Move:
    direction: Direction
    subject: str  # the run, or the golden's output
    what: str
    before: object
    after: object


@dataclass(frozen=True)
class Overlap:
    both: int
    only_saved: int
    only_new: int

    @classmethod
    def of(cls, saved: Collection, new: Collection) -> "Overlap":
        both = len({*saved} & {*new})
        return cls(both, len(saved) - both, len(new) - both)


@dataclass(frozen=True)
class Comparison:
    moves: list[Move]
    rows: Overlap
    limits: Overlap

    @property
    def exit_code(self) -> int:
        """As gm's own: 1 if anything is worse, and 2 if no row was compared."""
        return 1 if any(move.direction == "worse" for move in self.moves) else 0 if self.rows.both else 2

    def lines(self, most_listed: int) -> Iterator[str]:
        groups = {way: [move for move in self.moves if move.direction == way] for way in get_args(Direction)}
        for direction, moves in groups.items():
            if moves:
                yield from (f"## {direction.capitalize()}", "")
                for move in moves[:most_listed]:
                    yield f"- `{move.subject}` {move.what}: {move.before or 'none'} -> {move.after or 'none'}"
                yield from (f"- and {len(moves) - most_listed} more", "") if len(moves) > most_listed else ("",)
        for name, each in (("Rows", self.rows), ("Limits", self.limits)):
            yield f"{name}: {each.both} compared, {each.only_saved} only saved, {each.only_new} only in this run."
        yield f"Changes: {', '.join(f'{len(moves)} {direction}' for direction, moves in groups.items())}."


def compare(folder: Path, saved: Path) -> Comparison:
    verdicts, runs = saved_verdicts(saved), runs_in(folder)
    old_limits, limits = saved_limits(saved), limits_in(folder)
    moves = []
    for key in sorted(verdicts.keys() & runs.keys()):
        moves += _in_run(" ".join(filter(None, key)), verdicts[key].put_in(runs[key]), runs[key])
    for key in sorted(old_limits.keys() & limits.keys()):
        for name, before, after in zip(Limit._fields, old_limits[key], limits[key], strict=True):
            moves += _in_figure(" ".join(key), name, before, after)
    return Comparison(moves, Overlap.of(verdicts, runs), Overlap.of(old_limits, limits))


def _in_run(subject: str, old: Row, new: Row) -> Iterator[Move]:
    def direction(is_right: Callable[[Row], bool]) -> Direction:
        return "neither" if is_right(old) == is_right(new) else "better" if is_right(new) else "worse"

    if old.status != new.status:
        yield Move(direction(_has_right_verdict), subject, "verdict", old.status, new.status)
    elif new.status == "pass":
        yield from _in_figure(subject, "sees", old.sees, new.sees)
    else:
        is_scored = is_faulty(new) and new.status == "fail"
        if old.cause != new.cause:
            yield Move(direction(is_explained) if is_scored else "neither", subject, "cause", old.cause, new.cause)
        if _place(old) != _place(new):
            yield Move(direction(is_placed) if is_scored else "neither", subject, "place", _place(old), _place(new))


def _has_right_verdict(row: Row) -> bool:
    """A fault that is too small to be scored may pass or fail."""
    return row.status in (("pass",) if is_sound(row) else ("fail",) if is_faulty(row) else ("pass", "fail"))


def _place(row: Row) -> str:
    return ", ".join(filter(None, (row.where, row.operator)))


def _in_figure(subject: str, name: str, before: float | None, after: float | None) -> Iterator[Move]:
    """A smaller figure is a sharper check, and an absent one promises nothing."""
    old, new = (math.inf if figure is None else float(f"{figure:.2g}") for figure in (before, after))
    if max(old, new) > _FACTOR * min(old, new):
        yield Move("worse" if new > old else "better", subject, name, f"{old:g}", f"{new:g}")
