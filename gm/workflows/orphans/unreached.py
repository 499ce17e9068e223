"""Goldens of case files that no check reaches. Under `--strict`, those that could be checked here fail."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import msgspec
import torch

from gm.cases.declare import Case
from gm.cases.discover import Discovery
from gm.environment.detect import detect_key, resolve_device, why_unsupported
from gm.fallback import baseline_of, current
from gm.result import Result, not_checked
from gm.schema import Entry
from gm.store.store import Store
from gm.workflows.orphans.abandoned import looked_up


def without_a_case(store: Store, stored: Mapping[str, Sequence[Entry]], found: Discovery) -> list[Result]:
    """The goldens whose case is gone. Those that were imported, or that `gm.lookup` reads, need none."""
    gone = {
        case: baseline_of(entries) or entries[0]
        for case, entries in stored.items()
        if case not in found.cases and not any(e.meta.test or e.meta.origin == "imported" for e in entries)
    }
    if not gone or found.errors:
        return []
    in_use, backends = looked_up(store.project), ("cpu", detect_key(resolve_device(), "fp32").backend)
    return [
        not_checked(case, None, "no case" if baseline.key.backend in backends else None, "no case file declares it")
        for case, baseline in gone.items()
        if case not in in_use
    ]


def undeclared_precisions(entries: Sequence[Entry], case: Case, device: torch.device) -> list[Result]:
    """The goldens of this kind of device at a precision that the case has dropped."""
    platform = detect_key(device, "fp32").platform
    recorded = dict.fromkeys(entry.key.precision for entry in current(entries) if entry.key.platform == platform)
    return [
        msgspec.structs.replace(
            not_checked(case.name, None, "no check", f"the case no longer declares {precision}"), precision=precision
        )
        for precision in recorded
        if precision not in ("fp32", *case.precisions) and why_unsupported(device, precision) is None
    ]
