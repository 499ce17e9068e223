"""Checks that a case has dropped, by narrowing its `precisions` or its `devices`."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec
import torch

from gm.cases.declare import Case
from gm.environment.detect import detect_key, why_unsupported
from gm.fallback import current
from gm.key import PRECISIONS, Precision
from gm.result import Result, not_checked
from gm.schema import Entry
from gm.scope import Scope
from gm.workflows.check.verdict import Subject


def dropped_checks(subject: Subject, case: Case, device: torch.device, among: Sequence[Precision]) -> list[Result]:
    """One result for each precision that this device would have checked. `among` is empty for all precisions."""
    key = detect_key(device, "fp32")
    asked = [precision for precision in among or PRECISIONS if not case.scope.has(key.backend, precision)]
    own = {e.key.precision for e in current(subject.entries) if e.key.platform == key.platform and is_dropped(e, case)}
    before = recorded_scope(subject, key.backend) if asked else None
    return [
        msgspec.structs.replace(
            not_checked(case.name, None, "no check", why_dropped(case, key.backend, precision)), precision=precision
        )
        for precision in asked
        if precision in own or (before and before.has(key.backend, precision))
        if why_unsupported(device, precision) is None
    ]


def is_dropped(entry: Entry, case: Case) -> bool:
    """A case keeps its baseline, and goldens at fp32, whether or not it is checked at fp32."""
    backend, precision = entry.key.backend, entry.key.precision
    return not entry.is_baseline and not (case.runs_on(backend) and precision in ("fp32", *case.precisions))


def why_dropped(case: Case, backend: str, precision: Precision) -> str:
    return (
        f"the case no longer declares {precision}" if case.runs_on(backend) else f"the case no longer runs on {backend}"
    )


def recorded_scope(subject: Subject, backend: str | None = None) -> Scope | None:
    """What the case declared when it was recorded. With a `backend`, None if it would take a read to rule that out.

    Where the pointer does not say, the baseline shows a part: its own backend, and the precisions that it has limits
    for. It has one for fp32 in any event, so that counts only if there is no other.
    """
    baseline = subject.baseline
    if baseline is None or baseline.meta.scope:
        return baseline.meta.scope if baseline else None
    if baseline.meta.origin != "run" or backend not in (None, baseline.key.backend):
        return None
    assert subject.baseline_golden is not None
    record = subject.baseline_golden.record
    only_fp32 = record.precisions == ("fp32",) and not record.refused
    precisions = tuple(p for p in PRECISIONS if p in record.precisions and (only_fp32 or p != "fp32"))
    return Scope(precisions, (baseline.key.backend,))
