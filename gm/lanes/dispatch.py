"""Deciding where a request runs. A run in this process imports nothing else from this package."""

from __future__ import annotations

import atexit
import contextlib
import gc
import sys
from collections.abc import Callable, Iterator

import msgspec

from gm.config import Lane
from gm.errors import UsageError
from gm.result import Result
from gm.store.store import Store
from gm.workflows.request import OnResult, Placement, Progress, Request

_NEVER = 1 << 30


def dispatch(
    store: Store,
    request: Request,
    placement: Placement,
    progress: Progress,
    tell: Callable[[str], None],
    found: OnResult,
) -> list[Result]:
    """Check what the request names, in the environments that the placement means. Candidates are left pending."""
    with _starting_up():
        device, work = None if placement.names_lanes else _device_here(request, placement), None
        if device is not None and placement.jobs is None and placement.timeout is None:
            from gm.workflows.check.suite import check_work, find_work

            work = find_work(store, request.cases).having(request.forms).share(request.shard)
    if work is not None:
        return check_work(store, work, msgspec.structs.replace(request, device=device), progress, found)

    from gm.lanes.choose import Target, describe_lanes, fitting_lanes, named_lanes
    from gm.lanes.fleet import run_lanes
    from gm.lanes.intake import Intake
    from gm.lanes.suggest import lane_to_paste

    lanes, asked = store.project.config.lanes, placement.selector
    if device is not None:
        targets = [Target(None, Lane(), asked, request.device)]
    elif placement.names_lanes:
        targets = named_lanes(lanes, placement, request.device)
    elif not (targets := fitting_lanes(lanes, asked, request.device)):
        from gm.environment.detect import describe_devices

        raise UsageError(
            f"You asked for {asked}, and this process has {describe_devices()}. No lane claims it, and nothing was "
            f"written. {describe_lanes(lanes)}{lane_to_paste(asked)}"
        )
    take = Intake(store, request.policy).take_all
    return run_lanes(store, targets, request, placement, progress, tell, take, found)


@contextlib.contextmanager
def _starting_up() -> Iterator[None]:
    """What torch and the case files import stays, so the garbage collector need not walk it again and again."""
    if "torch" in sys.modules:
        yield
        return
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], _NEVER)  # young garbage is still collected
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*thresholds)
        atexit.register(gc.unfreeze)  # or Triton reports its objects as leaks at exit


def _device_here(request: Request, placement: Placement) -> str | None:
    from gm.environment.detect import find_device

    try:
        device = find_device(placement.selector, request.device)
    except UsageError:
        if not placement.selector:
            raise
        return None  # the right torch without the device that was named: a lane may have both
    return None if device is None else str(device)
