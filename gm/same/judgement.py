"""Whether two sides agree under one variation."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from gm.compare.outputs import Outputs
from gm.limits import FLOAT32_UNIT
from gm.result import TOO_BLUNT, Difference
from gm.same.constants import Reference
from gm.same.pair import Pair
from gm.same.references import references_agree
from gm.same.rounding import Rounding, over_tolerance
from gm.same.side import Side
from gm.same.structure import Unlike, other_structure, other_weights, other_writes

# function: the references differ. rounding: one side is too far from its own. values: one that gm cannot see into is
# too far from the other's. tolerance: the sides are further apart than the user allows.
Failure = Literal["function", "rounding", "values", "tolerance"]


@dataclass(frozen=True)
class Judgement:
    pair: Pair
    failure: Failure | Unlike | None = None
    differences: list[Difference] = field(default_factory=list)
    references: tuple[Reference, Reference] | None = None
    sees: float | None = None


def judge(pair: Pair) -> Judgement:
    actual, expected = pair.actual, pair.expected
    if unlike := other_structure(pair) or other_writes(pair):
        return Judgement(pair, unlike, unlike.differences)
    references, sharply = (Reference(actual), Reference(expected)), None
    own, theirs = pair.laid_out(actual, actual.real), pair.laid_out(expected, expected.real)
    if "none" not in (actual.sight, expected.sight):
        agreement = references_agree(pair)
        references, sharply = (agreement.actual, agreement.expected), agreement.sees
        if agreement.differences:
            return Judgement(pair, "function", agreement.differences, references)
    if found := over_tolerance(own, theirs):
        return Judgement(pair, "tolerance", found, references)
    exact = pair.together(references[0].outputs, references[1].outputs)
    is_blind = expected.sight == "none"
    trusted = None if is_blind else (theirs, pair.laid_out(expected, expected.exact))
    seen = []
    if is_blind and actual.sight != "none":
        found, least = _rounding(pair, expected, theirs, exact[0], None)
        if found:
            return Judgement(pair, "values", found, references)
        seen.append(least)
    is_own = actual.sight == "whole" or (is_blind and actual.sight == "part")
    found, least = _rounding(pair, actual, own, pair.laid_out(actual, actual.exact) if is_own else exact[1], trusted)
    if found:
        return Judgement(pair, "rounding" if is_own else "values", found, references)
    if unlike := other_weights(pair) or _unseen(pair, sharply):
        return Judgement(pair, unlike, unlike.differences)
    if actual.sight != "whole" or actual.runner.reach.is_compiled:
        seen.append(least)
    sees = (
        None
        if any(each.tolerance for each in own) or not least
        else max([*seen, min(sharply, least) if sharply else 0.0])
    )
    return Judgement(pair, references=references, sees=sees and float(f"{sees:.2g}"))


def _rounding(
    pair: Pair,
    side: Side,
    real: Outputs,
    exact: Outputs,
    trusted: tuple[Outputs, Outputs] | None,
) -> tuple[list[Difference], float]:
    """A decision that rounding has tipped is no fault, if all else follows from it."""
    rounding = Rounding(pair, side, real, exact, trusted)
    found = rounding.differences()
    if found and (tipped := side.after_its_ties()):
        rounding = Rounding(pair, side, real, pair.laid_out(side, tipped), trusted)
        found = rounding.differences()
    return found, rounding.sees


def _unseen(pair: Pair, sharply: float | None) -> Unlike | None:
    """Why agreeing shows too little. 16-bit results alone would let a fault of half a percent pass."""
    sides = pair.actual, pair.expected
    if all(each.tolerance for each in pair.actual.real):
        return None
    for side in (each for each in sides if each.obstacle and each.unit > FLOAT32_UNIT):
        summary = (
            f"`{side.name}` cannot run in float64: {side.obstacle}. Compare float32 copies, or give a `tolerance`."
        )
        return Unlike("inconclusive", side.name, summary, [])
    if sharply and sharply > TOO_BLUNT and all(side.sight == "whole" for side in sides):
        summary = (
            "The sides differ, but the last bits of weights and inputs move the result as far, so a change of 1% could "
            "pass. Compare fewer steps or a smaller part, or give a `tolerance`."
        )
        return Unlike("inconclusive", "output", summary, [])
    return None
