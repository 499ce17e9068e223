"""One request in one lane: starting its shards, following them, and accounting for every case."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import msgspec

from gm.errors import GmError
from gm.lanes.build import built_python
from gm.lanes.choose import Target
from gm.lanes.intake import LaneResults, is_as_asked
from gm.lanes.portable import LaneError
from gm.lanes.portable.processes import Processes, interpreter, shard_commands
from gm.lanes.protocol import LOG_LINES, CaseGroup, Checkout, Order, Outcome, RunFolder, Text, WorkList, receive, send
from gm.lanes.resume import hold, signature, take_over, unfinished
from gm.lanes.slurm import SlurmArray
from gm.lanes.snapshot import digest
from gm.lanes.ssh.shards import SshShards
from gm.names import case_argument, folder_name
from gm.result import Result
from gm.store.store import Store
from gm.workflows.request import Placement, Progress, Request

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")  # the bytes depend on them, and launchers drop them
_TAIL_BYTES = 16_000  # holds LOG_LINES lines of any usual length


class Shards(Protocol):
    def log(self, shard: int) -> Path: ...

    def ending(self, shard: int) -> str | None:
        """How the shard ended, or None while it waits or runs."""

    def cancel(self) -> None: ...


class LaneRun(contextlib.AbstractContextManager["LaneRun"]):
    def __init__(
        self,
        store: Store,
        target: Target,
        request: Request,
        placement: Placement,
        code: Path,
        tell: Callable[[str], None],
    ) -> None:
        self._store, self._target, self._code, self._tell = store, target, code, tell
        self._is_scratch = placement.is_scratch
        self._order = _order(store, target, request, placement, code)
        name = f"{folder_name(target.name or 'here')}-{time.strftime('%Y%m%d-%H%M%S')}-{digest(os.urandom(8))[:4]}"
        self._run = RunFolder(code.parent / "runs" / name)
        self._held = contextlib.ExitStack()
        self._numbers = range(1, self._order.shards + 1)
        self._shards: Shards | None = None
        self._endings: dict[int, str] = {}
        self._work_lists: dict[int, WorkList] = {}
        self._announced: set[str] = set()
        self._notices: set[Text] = set()  # those that were passed on
        self._handed: set[str] = set()  # the groups whose results the caller has
        self._errors_handed: set[tuple[str, str, str | None]] = set()
        self._kept = 0
        self._is_needed = False  # for its logs, or for a rerun
        self.refusal: str | None = None  # why the lane ran nothing

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._held.close()
        if self._kept:
            runs = self._show(self._run.path.parent)
            self._note(f"kept {self._kept} finished before. To run them again, delete {runs}")
        is_cut_short = kind is not None and issubclass(kind, KeyboardInterrupt)
        will_resume = is_cut_short and self._order.request.policy.records
        has_unused_work = self.refusal and self._run.outcomes(kept=True)
        if not (self._is_needed or will_resume or has_unused_work):
            shutil.rmtree(self._run.path, ignore_errors=True)

    @property
    def machine(self) -> str | None:
        """Where it runs: empty for this machine, and None if a scheduler decides."""
        return None if self._target.lane.slurm is not None else self._target.lane.ssh.rpartition("@")[2]

    def start(self) -> None:
        self._run.path.mkdir(parents=True)
        self._held.enter_context(hold(self._run))
        send(self._run.order, self._order)
        try:
            self._shards = self._start_far() if self._target.lane.ssh else self._start_near()
        except (GmError, LaneError) as error:
            self._refuse(str(error))

    def _start_near(self) -> Shards:
        lane, root = self._target.lane, self._store.project.root
        if lane.requirements:
            python = str(built_python(lane, root, self._note))
        else:
            python = interpreter(lane.python or sys.executable, root)
        commands = shard_commands(lane.launcher, python, root, self._code, self._run.path, self._order.shards)
        take_over(self._store, self._run, self._order)
        if lane.slurm is None:
            return Processes(commands, self._run.path, root)
        array = SlurmArray(commands, self._run, root, str(self._target.name), lane.slurm)
        self._note(f"submitted Slurm job {array.id}, with logs in {self._show(array.log(1).parent)}")
        return array

    def _start_far(self) -> Shards:
        shards = SshShards(self._store.project, self._target.lane, self._run, self._code, self._note)
        self._held.callback(shards.cancel)
        shards.open(unfinished(self._run, self._order))
        take_over(self._store, self._run, self._order)
        shards.start(self._order)
        return shards

    def is_running(self) -> bool:
        if self._shards is None:
            return False
        for shard in self._numbers:
            if shard not in self._endings and (ending := self._shards.ending(shard)):
                self._endings[shard] = ending
        self._read_work_lists()
        has_ended = len(self._endings) == len(self._numbers)
        if has_ended and not self._work_lists:
            self._is_needed = True
            self._refuse(f"It {self._endings[1]} before it ran a case.\n{self._log_text(1)}")
        if self.refusal:
            self.cancel()
        return not self.refusal and not has_ended

    def announce(self, progress: Progress) -> None:
        total = sum(map(len, self._shares()))
        for group in filter(None, (receive(self._run.current(shard), CaseGroup) for shard in self._numbers)):
            if total and group.name not in self._announced:
                self._announced.add(group.name)
                lane = f" (lane {self._target.name})" if self._target.name else ""
                progress(len(self._announced | self._handed) - 1, total, group.name + lane)
        for notice in filter(None, (receive(self._run.notice(shard), Text) for shard in self._numbers)):
            if notice not in self._notices:
                self._notices.add(notice)
                self._note(notice.text)

    def cancel(self) -> None:
        if self._shards is not None and len(self._endings) < len(self._numbers):
            with contextlib.suppress(OSError):
                self._run.stop.touch()
            self._shards.cancel()

    def arrivals(self, *, with_refusal: bool) -> LaneResults:
        """The results since the last call. Unless the run is cancelled, every case gets one at least."""
        self._read_work_lists()
        first = next(iter(self._work_lists.values()), WorkList())
        if self.refusal:
            errors = [self._error(f"lane {self._target.name}", self.refusal)] if with_refusal else []
        else:
            errors = [*(error for found in self._work_lists.values() for error in found.errors), *self._unshared()]
        results = []
        for error in errors:  # each shard finds most of them, in words of its own
            if (kind := (error.case, error.status, error.unchecked)) not in self._errors_handed:
                self._errors_handed.add(kind)
                results.append(error)
        for shard, share in enumerate([] if self.refusal else self._shares(), 1):
            results += self._of_shard(shard, [group for group in share if group.name not in self._handed])
        key = None if self.refusal else first.key
        return LaneResults(self._target, key, results, self._run.pending)

    def in_order(self, results: Sequence[Result]) -> list[Result]:
        """As a run in one process lists them."""
        first = {case for case, *_ in self._errors_handed}
        return sorted(results, key=lambda result: "" if result.case in first else result.case)

    def _of_shard(self, shard: int, share: Sequence[CaseGroup]) -> list[Result]:
        results, lost = list[Result](), list[str]()
        written = set(self._run.outcomes())  # a listing is fresh on NFS, which remembers that a file was not found
        for group in share:
            path = self._run.outcome(group.name)
            outcome = receive(path, Outcome) if path in written else None
            if outcome is None and shard not in self._endings:
                break  # a shard works in order
            self._handed.add(group.name)
            self._is_needed |= outcome is None or outcome.cut
            if outcome is None:
                lost += group.cases
            elif outcome.cut:
                ending = self._advice(self._rerun(group.cases), f"log: {self._log(shard)}")
                results += [self._error(result.case, f"{result.message}{ending}") for result in outcome.results]
            else:
                results += outcome.results
                self._kept += outcome.kept
        if not lost:
            return results
        ending = f"Shard {shard} of {len(self._numbers)} {self._endings[shard]}"
        told = (
            f"{ending}, and did not finish {', '.join(lost)}.\n{self._log_text(shard)}{self._advice(self._rerun(lost))}"
        )
        others = (self._error(case, f"{ending}." + self._advice(f"log: {self._log(shard)}")) for case in lost[1:])
        return [*results, self._error(lost[0], told), *others]

    def _read_work_lists(self) -> None:
        for shard in self._numbers:
            if shard not in self._work_lists and (work_list := receive(self._run.work_list(shard), WorkList)):
                self._work_lists[shard] = work_list
                if work_list.refusal:
                    self._refuse(work_list.refusal)
                elif work_list.key and not is_as_asked(work_list.key, self._target):
                    self._refuse(f"It is not what it claims: it has {work_list.key.environment}.")

    def _shares(self) -> list[tuple[CaseGroup, ...]]:
        known = {shard: found for shard, found in self._work_lists.items() if found.shares}
        first = next(iter(known.values()), None)
        return [known.get(shard, first).shares[shard - 1] for shard in self._numbers] if first else []

    def _unshared(self) -> list[Result]:
        """An error for each case that fell to no shard. Each shard deals out the cases that it has found itself."""
        if len(self._endings) < len(self._numbers):
            return []
        dealt = {case for share in self._shares() for group in share for case in group.cases}
        groups = (group for found in self._work_lists.values() for share in found.shares for group in share)
        told = "No shard ran it, because they did not all find the same cases. Every process must import the same ones."
        return [self._error(case, told) for group in groups for case in group.cases if case not in dealt]

    def _advice(self, *lines: str) -> str:
        return "" if self._is_scratch else "".join(f"\n{line}" for line in lines)

    def _rerun(self, cases: Sequence[str]) -> str:
        if self._order.request.policy.records:
            return "The finished work is kept. Run the same command again to do what is left."
        lane = ["--lane", self._target.name] if self._target.name else []
        return f"To check what is left: {shlex.join(['gm', 'verify', *map(case_argument, cases), *lane])}"

    def _log(self, shard: int) -> str:
        assert self._shards is not None
        return self._show(self._shards.log(shard))

    def _log_text(self, shard: int) -> str:
        assert self._shards is not None
        try:
            with self._shards.log(shard).open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
                lines = log.read().decode(errors="replace").splitlines()
        except OSError:
            return f"It left no log at {self._log(shard)}: it never started, or does not see that folder."
        telling = [line for line in lines if line.strip() and not line.startswith("submitit INFO")]
        return "\n".join(telling[-LOG_LINES:]) + self._advice(f"log: {self._log(shard)}")

    def _refuse(self, reason: str) -> None:
        name = self._target.name
        self.refusal = self.refusal or (f"The lane {name} was not used. {reason}" if name else reason)

    def _error(self, case: str, message: str) -> Result:
        return Result(case=case, precision=None, status="error", message=message, lane=self._target.name)

    def _note(self, text: str) -> None:
        self._tell(f"lane {self._target.name}: {text}" if self._target.name else text)

    def _show(self, path: Path) -> str:
        return self._store.project.show(path)


def _order(store: Store, target: Target, request: Request, placement: Placement, code: Path) -> Order:
    """Only a regenerate has a signature: a check that passes has always been run."""
    lane = target.lane
    order = Order(
        root=str(store.project.root),
        request=msgspec.structs.replace(request, device=target.device or os.environ.get("GM_DEVICE")),
        selector=target.selector,
        shards=placement.jobs or lane.jobs,
        env={name: os.environ[name] for name in _THREAD_VARIABLES if name in os.environ} | lane.env,
        timeout=placement.timeout or lane.timeout,
        checkout=Checkout(store.head, store.edits) if lane.ssh else None,
    )
    if not request.policy.records:
        return order
    return msgspec.structs.replace(order, signature=signature(store.project, lane, order, code))
