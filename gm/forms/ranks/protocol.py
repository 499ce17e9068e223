"""What gm and the ranks tell each other, through files in a private folder."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gm.forms.execute import Mode
from gm.forms.source import Conditions

POLL_SECONDS = 0.02  # small beside any conversion


@dataclass(frozen=True)
class RankSetup:
    root: Path
    case: str
    processes: int
    on_gpus: bool
    threads: int  # for each rank


@dataclass(frozen=True)
class Job:
    form: str
    conditions: Conditions
    mode: Mode
    is_shared: bool | None  # as in `CaseSource`


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def order(self) -> Path:
        return self.path / "order"

    @property
    def store(self) -> Path:
        """Where the ranks meet. A TCP store would listen on every network interface."""
        return self.path / "store"

    @property
    def death(self) -> Path:
        """The rank that the launcher saw end first, and its exit code."""
        return self.path / "death"

    def job(self, number: int) -> Path:
        return self.path / f"job-{number}"

    def product(self, number: int, rank: int) -> Path:
        return self.path / f"product-{number}-{rank}"

    def error(self, rank: int) -> Path:
        return self.path / f"error-{rank}"

    def pid(self, rank: int) -> Path:
        return self.path / f"pid-{rank}"

    def stack(self, rank: int) -> Path:
        return self.path / f"stack-{rank}"

    def log(self, rank: int | None) -> Path:
        """None for the launcher's."""
        return self.path / f"log-{rank}"


def send(path: Path, message: object) -> None:
    partial = path.with_suffix(".partial")
    partial.write_bytes(pickle.dumps(message))
    partial.replace(path)


def receive(path: Path) -> Any:
    """Only gm's own processes can write to the folder."""
    return pickle.loads(path.read_bytes())
