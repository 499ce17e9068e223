"""The next step after a result, which follows from its cause."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from gm.remedies import remedy
from gm.result import Result

_REASON = '"why"'


def next_steps(result: Result, sources: Sequence[str] = ()) -> list[str]:
    """`sources` are the artifacts that a pending result came from."""
    if result.status == "pending":
        return _pending(result, sources)
    if result.status == "missing" or (result.status == "fail" and not result.differences and result.cause is None):
        return [f"To record it: {_record(result)}"]
    return _failed(result) if result.status == "fail" else []


def _failed(result: Result) -> list[str]:
    supersede = _record(result, reason=True, choice=None if _supersedes_by_default(result) else "supersede")
    diverge = _record(result, reason=True, choice="supersede" if _has_the_baselines_key(result) else "diverge")
    if result.cause == "structure" and result.golden_key and not result.golden_key.torch:
        return [
            "If the imported file nests its values otherwise, import it again with --select PATH.",
            f"Else: {supersede}",
        ]
    if result.cause == "stateful" or result.cause == "random":
        return [remedy(result.cause)]
    if result.cause == "nondeterministic":
        own = any(difference.source == "user" for difference in result.differences)
        cover = "remove your `tolerance`, and the measured limit covers it" if own else f"measure the spread: {diverge}"
        return [f"Make the model deterministic, or {cover}"]
    if result.cause == "precision":
        if result.precision == "fp32":
            return [
                f"Switch {result.where} off in the model, and declare it in the case's `precisions` to check it too."
            ]
        return [f"The model is sound. If {result.precision} may be this far off here: {diverge}"]
    if result.cause == "backend":
        upstream = (
            f"gm diagnose {shlex.quote(result.case)} --repro DIR" if not result.test else "gm.diagnose(..., repro=DIR)"
        )
        return [f"To report it upstream: {upstream}", f"To accept it for this environment: {diverge}"]
    if _supersedes_by_default(result):
        unseeded = bool(result.test) and result.cause in ("weights", "inputs")
        seeding = ["If the test draws them at random, use gm.seeded and gm.rand."] * unseeded
        return [*seeding, f"If the change is a bug, fix it. If it is meant: {supersede}"]
    if result.cause in ("weights", "inputs"):
        return [
            f"If the case changed: {supersede}",
            f"If this version draws other values, use gm.seeded and gm.rand, or: {diverge}",
        ]
    if _has_the_baselines_key(result):
        return [f"If the change is a bug, fix it. If it is meant: {supersede}"]
    return [f"If the case changed: {supersede}", f"If only this environment differs: {diverge}"]


def accept_command(cases: Sequence[str], sources: Sequence[str]) -> str:
    return shlex.join(["gm", "accept", *cases, *(word for source in sources for word in ("--from", source))])


def _pending(result: Result, sources: Sequence[str]) -> list[str]:
    accept = f"{accept_command([result.case], sources)} -m {_REASON}"
    if result.needs == "choice" and result.message:  # it names the one choice that is open
        return []
    if result.needs == "choice":
        return [f"If the case changed: {accept} --supersede", f"If only this environment differs: {accept} --diverge"]
    return [f"It contradicts a golden, so it needs a reason: {accept}"] if result.needs else []


def _supersedes_by_default(result: Result) -> bool:
    if result.key is None or result.golden_key is None or result.divergent:
        return False
    if result.cause in ("structure", "inputs", "weights", "model"):
        return result.key.shares_libraries_with(result.golden_key)
    return bool(result.test) and _has_the_baselines_key(result)


def _has_the_baselines_key(result: Result) -> bool:
    return result.match == "exact" and (result.golden or "").endswith("/baseline.safetensors")


def _record(result: Result, *, reason: bool = False, choice: str | None = None) -> str:
    if result.test:
        words = [
            "pytest",
            shlex.quote(result.test),
            "--gm-regenerate",
            reason and f"--gm-reason {_REASON}",
            choice and f"--gm-{choice}",
        ]
    else:
        lane = result.lane and f"--lane {shlex.quote(result.lane)}"
        words = [
            "gm regenerate",
            shlex.quote(result.case),
            lane or "",
            reason and f"-m {_REASON}",
            choice and f"--{choice}",
        ]
    return " ".join(word for word in words if isinstance(word, str) and word)
