"""Narrowing a history down to its first bad point. A point is a commit or a release. Nothing here runs anything."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["good", "bad", "skip"]
Parents = Mapping[str, Sequence[str]]  # the points after the good one, oldest first, up to and including the bad one
Judge = Callable[[str, int], Verdict]  # gets a point, and the number of points that may still be the first bad one
_WIDENING = 3  # each skip triples the distance kept from skips, so a lone one costs one run and a long stretch a few


@dataclass(frozen=True)
class Boundary:
    """Where the failure starts."""

    last_good: str
    suspects: tuple[str, ...]  # oldest first. The last one is bad, and the others were skipped


def search(good: str, parents: Parents, judge: Judge) -> Boundary:
    points = list(parents)
    bits = {point: 1 << index for index, point in enumerate(points)}
    ancestry: dict[str, int] = {}  # each point with its ancestors, as a set of bits
    for point in points:
        ancestry[point] = bits[point]
        for parent in parents[point]:
            ancestry[point] |= ancestry.get(parent, 0)
    bad, remaining, skipped = points[-1], ancestry[points[-1]], set[str]()
    while True:
        ranks = {point: (ancestry[point] & remaining).bit_count() for point in points if bits[point] & remaining}
        chosen = _most_telling(ranks, bad, skipped)
        if chosen is None:
            cleared = (parent for parent in parents[next(iter(ranks))] if parent in bits)
            return Boundary(next(cleared, good), tuple(ranks))
        match judge(chosen, len(ranks)):
            case "good":
                remaining &= ~ancestry[chosen]
            case "bad":
                bad, remaining = chosen, remaining & ancestry[chosen]
            case "skip":
                skipped.add(chosen)


def in_line(good: str, later: Sequence[str]) -> Parents:
    return {point: [parent] for parent, point in zip([good, *later], later, strict=False)}


def _most_telling(ranks: Mapping[str, int], bad: str, skipped: set[str]) -> str | None:
    """The point nearest the middle that keeps its distance from the skipped ones, whose neighbours tend not to run.

    A point's rank is the number of suspects that would remain if it were bad.
    """
    skips = [ranks[point] for point in skipped & ranks.keys()]
    marks, enough = {0, len(ranks), *skips}, _WIDENING ** len(skips)
    untried = [point for point in ranks if point != bad and point not in skipped]

    def worth(point: str) -> tuple[int, int]:
        return min(enough, *(abs(ranks[point] - mark) for mark in marks)), -abs(2 * ranks[point] - len(ranks))

    return max(untried, key=worth, default=None)
