"""Recording one architecture: the plan of its changes, and its CPU baselines."""

import time
from collections.abc import Iterator
from pathlib import Path

from . import driver
from .cases import CASES, why_not_without_gm
from .catalogue import ARCHITECTURES
from .plan import Plan, make_plan
from .rows import Row, brief, fields_of


def record(folder: Path, name: str) -> Iterator[Row]:
    try:
        specimen = ARCHITECTURES[name].build()
        plan = make_plan(specimen)
    except Exception as error:
        Plan(skipped=brief(error)).write(folder, name)
        yield Row(architecture=name, status="skipped", message=brief(error))
        return
    for case in CASES:
        start, setting = time.perf_counter(), next(iter(case.precisions))
        if reason := why_not_without_gm(case.copy_of(specimen), "cpu", setting):
            fields = {"status": "skipped", "message": reason}
        else:
            fields = fields_of(driver.record(folder, name + case.suffix, case.copy_of(specimen), case.declared))
        plan.recordings[name + case.suffix] = Row(
            architecture=name, setting=setting, seconds=time.perf_counter() - start, **fields
        )
    plan.write(folder, name)
    yield from plan.recordings.values()
