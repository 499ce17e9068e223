"""The shell commands that reports print. Each runs as it is printed, and takes further options after it."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from gm.choice import Choice
from gm.names import case_argument
from gm.result import Result

_REASON = '"why"'


def regenerate(result: Result, *, reason: bool = False, choice: Choice | None = None) -> str:
    """Record a result again, with the tool and in the lane that made it."""
    if result.test:
        test = f"./{result.test}" if result.test.startswith("-") else result.test
        return shlex.join(["pytest", test, "--gm-regenerate"]) + _decision("--gm-reason", "--gm-", reason, choice)
    words = ["gm", "regenerate", case_argument(result.case), *_lane(result.lane)]
    return shlex.join(words) + _decision("-m", "--", reason, choice)


def accept(cases: Sequence[str], sources: Sequence[str], *, reason: bool = False, choice: Choice | None = None) -> str:
    """`sources` are the artifacts that the candidates came from."""
    words = ["gm", "accept", *map(case_argument, cases), *(word for source in sources for word in ("--from", source))]
    return shlex.join(words) + _decision("-m", "--", reason, choice)


def review(cases: Sequence[str]) -> str:
    return shlex.join(["gm", "review", *map(case_argument, cases)])


def prune(case: str) -> str:
    return shlex.join(["gm", "prune", case_argument(case)])


def verify(case: str, lane: str | None = None) -> str:
    return shlex.join(["gm", "verify", case_argument(case), *_lane(lane)])


def diagnose(result: Result) -> str:
    return shlex.join(
        [
            "gm",
            "diagnose",
            case_argument(result.case),
            *(["--form", result.form] if result.form else []),
            *_lane(result.lane),
        ]
    )


def repro(result: Result) -> str:
    if result.test:
        return "gm.diagnose(..., repro=DIR)"
    return shlex.join(["gm", "diagnose", case_argument(result.case), *_lane(result.lane), "--repro", "DIR"])


def _lane(lane: str | None) -> list[str]:
    return ["--lane", lane] if lane else []


def _decision(reason_option: str, prefix: str, reason: bool, choice: Choice | None) -> str:
    return (f" {reason_option} {_REASON}" if reason else "") + (f" {prefix}{choice}" if choice else "")
