"""Following the cases of the good commit through `gm mv`."""

from __future__ import annotations

from gm.schema import BASELINE, Meta
from gm.store.history import Pointers


def renames(at_good: Pointers, later: Pointers) -> dict[str, Meta]:
    """For each case that has been renamed since, the record of its baseline under the new name."""
    old = {meta.case: meta.formerly for meta in _baselines(at_good)}
    earlier = {formerly[: count + 1] for formerly in old.values() for count in range(len(formerly))}
    return {
        former.case: meta
        for meta in _baselines(later)
        for count, former in enumerate(meta.formerly)
        if old.get(former.case) == meta.formerly[:count] and meta.formerly[: count + 1] not in earlier
    }


def _baselines(pointers: Pointers) -> list[Meta]:
    entries = (own[BASELINE].entry for own in pointers.values() if BASELINE in own)
    return [entry.meta for entry in entries if entry]
