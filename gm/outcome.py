"""How each check of a case has ended, and the verdict that follows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from gm.result import Check

Outcome = Literal["passed", "failed", "excused", "unavailable"]


def decide(outcomes: Mapping[Check, Outcome]) -> Literal["pass", "fail", "inconclusive"]:
    """`outcomes` are those of the checks that were due. A pass is earned: no check counts for having been tried.

    An excuse is an experiment of the deep checks, so the output check has one only beside them.
    """
    found = set(outcomes.values())
    if "failed" in found or (outcomes.get("output") == "excused" and "reference" not in outcomes):
        return "fail"
    return "inconclusive" if "unavailable" in found or not found else "pass"
