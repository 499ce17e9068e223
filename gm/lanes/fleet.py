"""Running a request in several lanes, and gathering what they hand back."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from gm.config import Project
from gm.errors import StoreError, UsageError
from gm.fallback import current
from gm.lanes.choose import Target
from gm.lanes.intake import LaneResults, results_only
from gm.lanes.lane_run import LaneRun
from gm.lanes.snapshot import snapshot
from gm.names import matches
from gm.result import Result
from gm.schema import Entry
from gm.store.store import Store
from gm.workflows.request import Placement, Progress, Request

_POLL_SECONDS = 0.2  # progress that looks live, at little cost to a network disk


def run_lanes(
    store: Store,
    targets: Sequence[Target],
    request: Request,
    placement: Placement,
    progress: Progress,
    tell: Callable[[str], None],
    take: Callable[[LaneResults], list[Result]] | None = None,
) -> list[Result]:
    """Run a request in each lane and return the results. The pending folder and remembered keys are not touched.

    A caller that wants more passes `take`, which gets each lane's results while their candidates still exist.
    """
    if os.name != "posix":
        raise UsageError("Lanes, --jobs and --timeout need Linux or macOS. On Windows, use WSL or --shard.")
    _fetch(store, targets, request, tell)
    take = take or functools.partial(results_only, policy=request.policy)
    with _scratch(store.project) as scratch, _signals_interrupt(), contextlib.ExitStack() as stack:
        code = snapshot(scratch)
        runs = [stack.enter_context(LaneRun(store, target, request, placement, code, tell)) for target in targets]
        try:
            _drive(runs, progress)
        finally:  # after Ctrl-C too, what is finished is taken
            for run in runs:
                run.cancel()
            results = [result for run in runs for result in take(run.results())]
        if all(run.refusal for run in runs):
            raise UsageError("\n".join(dict.fromkeys(str(run.refusal) for run in runs)) + "\nNothing was written.")
    return results


def _drive(runs: Sequence[LaneRun], progress: Progress) -> None:
    """Lanes on Slurm queue at once. The others take turns, as they may share this machine's GPUs and memory."""
    queued = [run for run in runs if run.is_on_slurm]
    for run in queued:
        run.start()
    for run in (*(run for run in runs if run not in queued), *queued):
        if run not in queued:
            run.start()
        while run.is_running(progress):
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
            folder.mkdir(parents=True, exist_ok=True)
            (folder / ".gitignore").write_text("*\n")
        except OSError:
            continue
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="gm-", ignore_cleanup_errors=True) as temporary:
        yield Path(temporary)


@contextlib.contextmanager
def _signals_interrupt() -> Iterator[None]:
    """A cancelled CI job or a closed terminal ends the shards as Ctrl-C does. `nohup` keeps its meaning."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if is_main and signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
