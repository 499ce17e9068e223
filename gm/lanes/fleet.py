"""Running a request in several lanes, and gathering what they hand back."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from gm.config import Project
from gm.errors import StoreError, UsageError
from gm.fallback import current
from gm.lanes.choose import Target
from gm.lanes.intake import LaneResults, results_only
from gm.lanes.lane_run import LaneRun
from gm.lanes.signals import uninterrupted
from gm.lanes.snapshot import snapshot
from gm.names import matches
from gm.result import Result
from gm.schema import Entry
from gm.store.atomic import make_ignored
from gm.store.store import Store
from gm.workflows.request import OnResult, Placement, Progress, Request

_POLL_SECONDS = 0.2  # progress that looks live, at little cost to a network disk


def run_lanes(
    store: Store,
    targets: Sequence[Target],
    request: Request,
    placement: Placement,
    progress: Progress,
    tell: Callable[[str], None],
    take: Callable[[LaneResults], list[Result]] | None = None,
    found: OnResult = lambda _: None,
) -> list[Result]:
    """Run a request in each lane and return the results. The pending folder and remembered keys are not touched.

    A caller that wants more passes `take`, which gets results as they arrive, while their candidates still exist.
    `found` gets each result that `take` makes of them, also those that were finished when an interrupt came.
    """
    if os.name != "posix":
        raise UsageError("Lanes, --jobs and --timeout need Linux or macOS. On Windows, use WSL or --shard.")
    _fetch(store, targets, request, tell)
    take = take or functools.partial(results_only, policy=request.policy)
    with _scratch(store.project) as scratch, contextlib.ExitStack() as stack:
        code = snapshot(scratch)
        runs = [stack.enter_context(LaneRun(store, target, request, placement, code, tell)) for target in targets]
        taken: dict[LaneRun, list[Result]] = {run: [] for run in runs}

        def gather(run: LaneRun) -> None:
            with uninterrupted():  # or a result could be lost, or be handed over twice
                # While no lane has a result, a refusal may yet become the error of the whole command.
                arrived = run.arrivals(with_refusal=any(taken.values()))
                for result in take(arrived) if arrived.results else ():
                    taken[run].append(result)
                    found(result)

        try:
            _drive(runs, progress, gather)
        finally:
            with contextlib.ExitStack() as ending:  # each step is taken, whatever a second Ctrl-C cuts short
                for step in (gather, LaneRun.cancel):
                    for run in reversed(runs):
                        ending.callback(step, run)
        if all(run.refusal for run in runs) and not any(taken.values()):
            refusals = dict.fromkeys(str(run.refusal) for run in runs)
            raise UsageError("\n".join([*refusals, *["Nothing was written."] * (not placement.is_scratch)]))
        for run in runs:
            gather(run)
    return [result for run in runs for result in run.in_order(taken[run])]


def _drive(runs: Sequence[LaneRun], progress: Progress, gather: Callable[[LaneRun], None]) -> None:
    """Lanes on one machine take turns, as they may share its GPUs and memory. The others run at once."""
    waiting, running = sorted(runs, key=lambda run: run.machine == ""), list[LaneRun]()
    while waiting or running:
        for run in list(waiting):
            if run.machine is None or all(run.machine != other.machine for other in running):
                waiting.remove(run)
                running.append(run)
                run.start()
        for run in list(running):
            if not run.is_running():
                running.remove(run)
            gather(run)
            run.announce(progress)
        if running:
            time.sleep(_POLL_SECONDS)


def _fetch(store: Store, targets: Sequence[Target], request: Request, tell: Callable[[str], None]) -> None:
    """A lane has no DVC, and may see neither the cache nor the remote, so the data goes into the working files."""
    stored = [entries for case, entries in store.scan()[0].items() if matches(case, request.cases)]
    wanted = [entry for entries in stored for entry in current(entries) if any(_may_read(t, entry) for t in targets)]
    try:
        store.download(wanted)
    except StoreError as error:
        tell(f"Some goldens could not be fetched. {error}")
    for entry in wanted:
        with contextlib.suppress(StoreError):  # its own check reports it
            if store.read_local(entry) is not None:
                store.read_bytes(entry)


def _may_read(target: Target, entry: Entry) -> bool:
    if entry.is_baseline or entry.key.backend == "cpu":
        return True
    return target.device != "cpu" and target.selector.sm in ("", entry.key.arch)


@contextlib.contextmanager
def _scratch(project: Project) -> Iterator[Path]:
    """Inside the project, which every lane sees, unless that cannot be written."""
    for folder in (project.scratch, project.pending / project.scratch.name):
        try:
            make_ignored(folder)
        except OSError:
            continue
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="gm-", ignore_cleanup_errors=True) as temporary:
        yield Path(temporary)
