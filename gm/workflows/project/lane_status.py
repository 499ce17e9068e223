"""What each lane would check a case against, told from the pointers without starting the lane.

A lane is taken to have the environment that it had when this checkout last used it, or else what it claims.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from gm.config import Lane, Project
from gm.fallback import baseline_of, current, select
from gm.key import Key
from gm.names import folder_name
from gm.schema import Entry, Value
from gm.store.atomic import write_atomically

Coverage = Literal["exact", "fallback", "divergent", "stale", "missing", "unknown"]


class _Probed(Value, frozen=True):
    lane: Lane
    key: Key


@dataclass(frozen=True)
class LaneColumn:
    """A lane, with the key that it had when this checkout last ran it. Without one, its claims stand for it."""

    lane: Lane
    probed: Key | None

    @classmethod
    def of(cls, project: Project, name: str) -> LaneColumn:
        lane = project.config.lanes[name]
        try:
            last = msgspec.json.decode(_path(project, name).read_bytes(), type=_Probed)
        except (OSError, msgspec.DecodeError):
            return cls(lane, None)
        return cls(lane, last.key if last.lane == lane else None)

    def coverage(self, entries: Sequence[Entry]) -> Coverage:
        baseline, live = baseline_of(entries), current(entries)
        if baseline is None:
            return "missing"
        if self.probed is None and not self.lane.selector:
            return "unknown"
        own = [entry for entry in entries if self._is_own(entry.key)]
        fresh = [entry for entry in own if entry in live]
        if {entry.key.precision for entry in own} - {entry.key.precision for entry in fresh}:
            return "stale"
        if fresh:
            return "divergent" if any(entry.meta.divergent for entry in fresh) else "exact"
        key = self.probed or self._claimed_key(baseline.key)
        if baseline.key.backend != "cpu" and key.backend == "cpu" and (self.probed or self.lane.device):
            return "missing"  # the case runs only on a GPU
        selection = select(entries, key.at(baseline.key.precision))
        return "missing" if selection is None else "divergent" if selection.entry.meta.divergent else "fallback"

    def _is_own(self, key: Key) -> bool:
        if self.probed is None:
            return self.lane.claims(key)
        return msgspec.structs.replace(key, libraries={}).at(self.probed.precision) == self.probed

    def _claimed_key(self, baseline: Key) -> Key:
        claimed, backend = self.lane.selector, self.lane.backend or baseline.backend
        arch = claimed.sm or (baseline.arch if backend == baseline.backend else "any")
        return Key(backend=backend, arch=arch, torch=claimed.torch, runtime=claimed.cuda, precision="fp32")


def remember_key(project: Project, name: str, key: Key) -> None:
    with contextlib.suppress(OSError):  # a read-only checkout goes by the claims
        probed = _Probed(project.config.lanes[name], key)
        write_atomically(_path(project, name), msgspec.json.encode(probed), durable=False)


def _path(project: Project, name: str) -> Path:
    return project.scratch / "keys" / f"{folder_name(name)}.json"
