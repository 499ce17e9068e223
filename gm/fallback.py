"""Which golden a key is checked against. Pure: the answer depends on the set of pointers and on nothing else."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

from packaging.version import Version

from gm.key import Key, is_coarser, version_order
from gm.schema import Entry, Value

Match = Literal["exact", "fallback"]
Rule = Literal["the exact key", "the same platform and precision", "the baseline's platform", "the baseline"]


class Selection(Value, frozen=True):
    entry: Entry
    rule: Rule

    @property
    def match(self) -> Match:
        return "exact" if self.rule == "the exact key" else "fallback"


def baseline_of(entries: Iterable[Entry]) -> Entry | None:
    return next((entry for entry in entries if entry.is_baseline), None)


def current(entries: Sequence[Entry]) -> list[Entry]:
    """The goldens accepted under the baseline's revision. The others are stale."""
    baseline = baseline_of(entries)
    return [entry for entry in entries if baseline and entry.meta.revision == baseline.meta.revision]


def holder_of(entries: Sequence[Entry], key: Key) -> Entry | None:
    """The golden, current or stale, that a new one for this key would replace."""
    return max((entry for entry in entries if entry.key == key), key=_age, default=None)


def select(entries: Sequence[Entry], key: Key) -> Selection | None:
    baseline = baseline_of(entries)
    if baseline is None:
        return None
    live = current(entries)
    if exact := holder_of(live, key):
        return Selection(exact, "the exact key")
    usable = [e for e in live if not e.key.newer_in(key) and not is_coarser(e.key.precision, key.precision)]
    shared = [entry for entry in usable if _on_baselines_platform(entry, baseline, key)]
    divergent = [entry for entry in shared if entry.meta.divergent]
    same = [
        entry
        for entry in usable
        if (entry.key.platform, entry.key.precision) == (key.platform, key.precision)
        and (entry in shared or not any(hider.key.newer_in(entry.key) for hider in divergent))
    ]
    if same:
        return Selection(max(same, key=_age), "the same platform and precision")
    if shared:
        return Selection(max(shared, key=_age), "the baseline's platform")
    return None if is_coarser(baseline.key.precision, key.precision) else Selection(baseline, "the baseline")


def why_not(entry: Entry, entries: Sequence[Entry], key: Key) -> str:
    """Why a golden that was not selected was passed over."""
    if entry not in current(entries):
        return f"stale: accepted under revision {entry.meta.revision}"
    if is_coarser(entry.key.precision, key.precision):
        return "coarser precision"
    if not entry.is_baseline and entry.key.platform != key.platform and entry.key.backend != "cpu":
        return "another platform"
    if not entry.is_baseline and (newer := entry.key.newer_in(key)):
        return f"newer {', '.join(newer)}"
    return "another golden comes first"


def _on_baselines_platform(entry: Entry, baseline: Entry, key: Key) -> bool:
    """Goldens of the baseline's platform serve every platform, unless that is a GPU: then they serve it alone."""
    serves = baseline.key.backend == "cpu" or baseline.key.platform == key.platform
    return serves and (entry.key.platform, entry.key.precision) == (baseline.key.platform, baseline.key.precision)


def _age(entry: Entry) -> tuple[object, ...]:
    key = entry.key
    own: list[tuple[Version, str]] = [version_order(version) for version in (key.torch, key.runtime, key.cudnn)]
    libraries = [(name, version_order(version)) for name, version in sorted(key.libraries.items())]
    return own, libraries, entry.is_baseline, entry.name
