"""The choice that a result needs when it disagrees with the baseline. Accept and the advice both ask here."""

from __future__ import annotations

from typing import Literal

from gm.key import Key
from gm.schema import Cause, Entry, Origin

Choice = Literal["supersede", "diverge"]
_CASE_CHANGED: tuple[Cause, ...] = ("structure", "inputs", "weights", "model", "inconclusive")


def supersedes_by_default(key: Key, origin: Origin, cause: Cause | None, baseline: Entry, failed: Entry | None) -> bool:
    """Whether a result supersedes with no choice given. `failed` is the golden that it was checked against.

    Under the same libraries, only the case itself can have changed.
    """
    if origin == "values" and key == baseline.key:
        return True
    known = [baseline, failed] if failed and not failed.meta.divergent else [baseline]
    return cause in _CASE_CHANGED and any(key.shares_libraries_with(entry.key) for entry in known)


def can_diverge(key: Key, baseline: Entry) -> bool:
    return key != baseline.key
