"""`gm diagnose` in a lane."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from gm.errors import UsageError
from gm.lanes.choose import named_lanes
from gm.lanes.fleet import run_lanes
from gm.lanes.intake import LaneResults, results_only
from gm.lanes.protocol import RunFolder
from gm.result import Result
from gm.store.atomic import write_atomically
from gm.store.store import Store
from gm.workflows.request import Placement, Progress, Request


def diagnose_in_lane(
    store: Store, request: Request, lane: str, progress: Progress, tell: Callable[[str], None]
) -> list[Result]:
    def take(arrived: LaneResults) -> list[Result]:
        results = results_only(arrived, request.policy)
        try:
            for path in RunFolder(arrived.folder.parent).repro.glob("*") if request.repro else ():
                write_atomically(Path(str(request.repro), path.name), path.read_bytes())
        except OSError as error:
            raise UsageError(f"The script could not be written to {request.repro}: {error.strerror}.") from error
        return results

    placement = Placement(lanes=(lane,), jobs=1)
    targets = named_lanes(store.project.config.lanes, placement, request.device)
    return run_lanes(store, targets, request, placement, progress, tell, take)
