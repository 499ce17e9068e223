"""The sweep's results: one line of JSON for each run."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, get_args

import msgspec

Kind = Literal["healthy", "fault", "refactor", "kernel", "branch", "fp8"]
KINDS = get_args(Kind)
PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
WEIGHTS_16 = "weights16"
FP8 = "fp8"
SIXTEEN_BITS = ("fp16", "bf16", WEIGHTS_16)
UNQUANTISED = (*PRECISIONS, WEIGHTS_16)
SETTINGS = (*UNQUANTISED, FP8)


class Row(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    architecture: str
    setting: str = ""  # empty if the row is about the whole architecture
    kind: Kind = "healthy"
    change: str = ""
    planted: str = ""  # what gm should give as `where`
    size: float = 0.0  # of the change, in float64
    status: str  # gm's; `skipped` if the model does not run without gm either; `cut off` by the time budget
    cause: str | None = None
    where: str | None = None
    operator: str | None = None
    checks: tuple[str, ...] = ()
    sees: float | None = None
    message: str | None = None
    warnings: tuple[str, ...] = ()
    summary: str | None = None  # of the diagnosis
    worst: dict | None = None  # the difference that is furthest over its limit, as in gm's JSON
    seconds: float = 0.0


def fields_of(result: dict) -> dict:
    """The fields of a row that come from one result of gm's JSON."""
    same = ("status", "cause", "where", "operator", "checks", "sees", "message", "warnings")
    return {name: result[name] for name in same if result.get(name) is not None} | {
        "summary": (result.get("diagnosis") or {}).get("summary"),
        "worst": max(result.get("differences", ()), key=lambda difference: difference["ratio"], default=None),
    }


def append(path: Path, rows: Iterable[Row]) -> None:
    """One write in append mode, so that workers can share the file."""
    with path.open("ab", buffering=0) as file:
        file.write(b"".join(msgspec.json.encode(row) + b"\n" for row in rows))


def read(path: Path) -> list[Row]:
    """A last line that a kill left unfinished is ignored."""
    return [msgspec.json.decode(line, type=Row) for line in path.read_bytes().split(b"\n")[:-1]]


def sweeps_in(folder: Path) -> dict[str, list[Row]]:
    """The rows of each check, by its label."""
    return {path.stem.removeprefix("check-"): read(path) for path in sorted(folder.glob("check-*.jsonl"))}


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
