"""Recording one architecture: the plan of its changes, and its CPU baselines."""

import time
from collections.abc import Collection, Iterator
from pathlib import Path

from . import driver
from .cases import CASES, why_not_without_gm
from .catalogue import ARCHITECTURES
from .plan import Plan, extend_plan
from .rows import Kind, Row, brief, fields_of


def record(folder: Path, kinds: Collection[Kind], settings: Collection[str], name: str) -> Iterator[Row]:
    """What an earlier recording holds of other kinds and settings stays."""
    plan, recordings = Plan.read(folder, name) or Plan(), {}
    plan.skipped = None
    try:
        specimen = ARCHITECTURES[name].build()
        extend_plan(plan, specimen, kinds, settings)
    except Exception as error:
        Plan(skipped=brief(error)).write(folder, name)
        yield Row(architecture=name, status="skipped", message=brief(error))
        return
    for case in (case for case in CASES if case.precisions.keys() & settings):
        start, setting = time.perf_counter(), next(iter(case.precisions))
        if reason := why_not_without_gm(case.copy_of(specimen), "cpu", setting):
            fields = {"status": "skipped", "message": reason}
        else:
            fields = fields_of(driver.record(folder, name + case.suffix, case.copy_of(specimen), case.declared))
        recordings[name + case.suffix] = Row(
            architecture=name, setting=setting, seconds=time.perf_counter() - start, **fields
        )
    plan.recordings |= recordings
    plan.write(folder, name)
    yield from recordings.values()
