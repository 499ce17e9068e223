"""Goldens whose case no file declares. In a strict run, those that could be checked here fail."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gm.cases.discover import Discovery
from gm.environment.detect import detect_key, resolve_device
from gm.environment.libraries import installed_versions
from gm.fallback import baseline_of
from gm.result import Result, not_checked
from gm.schema import Entry
from gm.store.store import Store
from gm.workflows.orphans.conditional import Conditional
from gm.workflows.orphans.hardware import has_run_only_on_other_gpus
from gm.workflows.orphans.source import looked_up

_CONDITION = "its file declares it under a condition that is false here"


def without_a_case(store: Store, stored: Mapping[str, Sequence[Entry]], found: Discovery) -> list[Result]:
    """Goldens that were imported, or that `gm.lookup` reads, need no case."""
    gone = {
        case: entries
        for case, entries in stored.items()
        if case not in found.cases and not any(e.meta.test or e.meta.origin == "imported" for e in entries)
    }
    if not gone or found.errors:
        return []
    in_use, conditional = looked_up(store.project), Conditional(store.project, found)
    return [_result(case, entries, conditional.has(case)) for case, entries in gone.items() if case not in in_use]


def _result(case: str, entries: Sequence[Entry], is_conditional: bool) -> Result:
    """A condition is taken to be about a GPU or a library, if the goldens were recorded with one that is not here."""
    baseline, here = baseline_of(entries) or entries[0], detect_key(resolve_device(), "fp32")
    if not is_conditional:
        could_run = baseline.key.backend in ("cpu", here.backend)
        return not_checked(case, None, "no case" if could_run else None, "no case file declares it")
    libraries = baseline.key.libraries
    is_for_others = has_run_only_on_other_gpus(entries, here) or len(installed_versions(libraries)) < len(libraries)
    return not_checked(case, None, None if is_for_others else "skipped", _CONDITION)
