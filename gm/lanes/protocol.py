"""What a caller and its workers tell each other. It all goes through files, which reach containers and clusters."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from gm.key import Key
from gm.lanes.portable import LOG_LINES as LOG_LINES
from gm.names import folder_name
from gm.requirement import Selector
from gm.result import Result
from gm.schema import Value
from gm.store.atomic import write_atomically
from gm.workflows.request import Request

GROUP_HEADING = "gm: running "  # starts the part of a worker's log that belongs to one group
_Message = TypeVar("_Message", bound=Value)


class Checkout(Value, frozen=True):
    """The state of the caller's repository, as a candidate's provenance gives it."""

    commit: str | None
    edits: str


class Order(Value, frozen=True, kw_only=True):
    root: str
    request: Request
    selector: Selector  # what was asked, together with what the lane claims
    shards: int
    env: dict[str, str]
    timeout: float | None = None  # minutes for one group
    checkout: Checkout | None = None  # for a lane that has a copy of the files, and no repository to ask
    signature: str = ""  # equal for runs that may take over each other's finished work


class CaseGroup(Value, frozen=True):
    """What is handed back in one piece: a case, or the goldens that one test file owns."""

    name: str
    cases: tuple[str, ...]


class Text(Value, frozen=True):
    text: str


class WorkList(Value, frozen=True, kw_only=True):
    """What a worker found, before it ran anything."""

    refusal: str | None = None
    key: Key | None = None
    shares: tuple[tuple[CaseGroup, ...], ...] = ()  # of every shard, so that one that never starts can be reported too
    errors: tuple[Result, ...] = ()


class Outcome(Value, frozen=True, kw_only=True):
    group: str
    results: tuple[Result, ...]
    cut: bool = False  # its process died or was stopped
    kept: bool = False  # taken over from an unfinished run
    time: float = 0
    environment: str = ""
    standings: tuple[str, ...] = ()  # for each result, the goldens that it was judged against


@dataclass(frozen=True)
class RunFolder:
    """The files of one run in one lane. Shards count from 1."""

    path: Path

    @property
    def order(self) -> Path:
        return self.path / "order.json"

    @property
    def pending(self) -> Path:
        return self.path / "pending"

    @property
    def repro(self) -> Path:
        """Holds the script that `gm diagnose --repro` asks for."""
        return self.path / "repro"

    @property
    def stop(self) -> Path:
        """Asks workers to end, where a signal does not get through their launcher."""
        return self.path / "stop"

    def work_list(self, shard: int) -> Path:
        return self.path / f"shard-{shard}.json"

    def current(self, shard: int) -> Path:
        """Holds the group that the shard is working on."""
        return self.path / f"shard-{shard}.now"

    def loading(self, shard: int) -> Path:
        """Holds the name of the case file that the shard's new worker is importing."""
        return self.path / f"shard-{shard}.loads"

    def notice(self, shard: int) -> Path:
        """Holds the latest thing that the shard wants the user to read."""
        return self.path / f"shard-{shard}.says"

    def ended(self, shard: int) -> Path:
        return self.path / f"shard-{shard}.end"

    def outcome(self, group: str, *, kept: bool = False) -> Path:
        return self.path / ("kept" if kept else "done") / f"{folder_name(group)}.json"

    def outcomes(self, *, kept: bool = False) -> list[Path]:
        return sorted(self.outcome("any", kept=kept).parent.glob("*.json"))


def send(path: Path, message: Value) -> None:
    write_atomically(path, msgspec.json.encode(message), durable=False)


def receive(path: Path, kind: type[_Message]) -> _Message | None:
    """None if the file is not there yet, or was cut short when its machine went down."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError):
        return None
