"""The checks of one trial, all in this process. No other file here uses gm's private modules."""

import contextlib
import functools
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

import gm
from benchmarks.sweep import driver, rows
from gm.cases.declare import CASES_ATTRIBUTE
from gm.config import Project
from gm.environment.detect import resolve_device
from gm.store.pending import Pending
from gm.store.store import Store
from gm.workflows.accept.apply import settle
from gm.workflows.check.case import check_case
from gm.workflows.request import Decision, Policy, Request

from . import ao, liger
from .trial import Fault

TRIALS = liger.trials() | ao.trials()
LADDER = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3)
RECORD, VERIFY, OWN_TEST = "first recording", "against a golden", "own test"
GOOD, CAUGHT = ("written", "unchanged", "pass"), ("refused", "fail")


class Row(rows.Row, frozen=True, kw_only=True, omit_defaults=True):
    """`architecture` is the trial and `setting` the check. A fault is `size` in the phase `change` of `planted`."""

    result: dict = {}  # noqa: RUF012  # as `--json` prints it


def run_gm(name: str, folder: Path, device: str, *, portable: bool = False, **policy) -> dict:
    """`gm verify`, or `gm regenerate` with that `mode`. Unless it is `portable`, the case is for this device only."""
    trial, policy = TRIALS[name], Policy(leaves_candidates="mode" in policy, **policy)
    declare = gm.case(name=name, devices=() if portable else resolve_device(device).type, **trial.options)
    (case,) = getattr(declare(lambda: trial.build("cpu" if portable else device)), CASES_ATTRIBUTE)
    driver.set_up(folder)
    store = Store(Project.at(folder))
    checked = check_case(store, case, resolve_device(device), Request(policy))
    results = [item.save(Pending(store.project.pending), policy) for item in checked]
    results = settle(store, results, Decision()) if policy.records else results
    return msgspec.to_builtins(next((result for result in results if result.failed), results[-1]))


def _row(name: str, check: str, work: Callable[[], dict], fault: Fault | None = None, gain: float = 0.0) -> Row:
    start = time.perf_counter()
    try:
        result = work()
    except Exception:
        result = {"status": "error", "message": traceback.format_exc()}
    status = "not reached" if fault and not fault.reached.is_set() and result["status"] in GOOD else result["status"]
    planted = {"kind": "fault", "planted": fault.kernel, "change": fault.phase, "size": gain} if fault else {}
    seconds = round(time.perf_counter() - start, 1)
    return Row(architecture=name, setting=check, status=status, seconds=seconds, result=result, **planted)


class Checks:
    def __init__(self, name: str, device: str, folder: Path):
        self.name, self.trial, self.device, self.folder = name, TRIALS[name], device, folder
        self.statuses: dict[tuple, str] = {}

    def row(self, check: str, fault: Fault | None = None, gain: float = 0.0) -> Row:
        """The healthy first recording leaves the golden."""

        def work():
            planted = functools.partial(fault.of, gain) if fault else contextlib.nullcontext
            if check == OWN_TEST:
                return {"status": "pass" if self.trial.own_test(self.device, planted) else "fail"}
            with planted():
                if check == VERIFY:
                    return run_gm(self.name, self.folder / "golden", self.device, deep=None if fault else True)
                folder = Path(tempfile.mkdtemp(dir=self.folder)) if fault else self.folder / "golden"
                return run_gm(self.name, folder, self.device, mode="regenerate")

        row = _row(self.name, check, work, fault, gain)
        self.statuses[check, fault and fault.phase, gain] = row.status
        return row

    def across_devices(self) -> Iterator[Row]:
        run = functools.partial(run_gm, self.name, self.folder / "portable", portable=True)
        yield _row(self.name, "recording on the CPU", lambda: run("cpu", mode="regenerate"))
        yield _row(self.name, "against the CPU's", lambda: run(self.device))
        yield _row(self.name, "recording after the CPU's", lambda: run(self.device, mode="regenerate"))

    def ladder(self, check: str, fault: Fault) -> Iterator[Row]:
        """Bisects, from the gain that has been tried. A larger fault is taken to be caught if a smaller one is."""
        low, high, rung = 0, len(LADDER), LADDER.index(self.trial.gain)
        while low < high:
            if (check, fault.phase, LADDER[rung]) not in self.statuses:
                yield self.row(check, fault, LADDER[rung])
            status = self.statuses[check, fault.phase, LADDER[rung]]
            if status not in (*GOOD, *CAUGHT):
                return
            low, high = (low, rung) if status in CAUGHT else (rung + 1, high)
            rung = (low + high) // 2

    def all(self) -> Iterator[Row]:
        """The rows that matter most come first, since time may run out."""
        trial = self.trial
        yield (recorded := self.row(RECORD))
        if recorded.status in GOOD:
            yield self.row(VERIFY)
        if trial.own_test:
            yield self.row(OWN_TEST)
        # A catch proves nothing where the healthy kernel fails too, and a recording runs no form.
        sound = [check for (check, *_), status in self.statuses.items() if status in GOOD]
        sound = [check for check in sound if check != RECORD or "forms" not in trial.options]
        for fault in trial.faults:
            yield from (self.row(check, fault, trial.gain) for check in sound)
        if trial.portable and self.device != "cpu":
            yield from self.across_devices()
        for check in reversed(sound) if trial.own_test else ():
            for fault in trial.faults:
                yield from self.ladder(check, fault)


def check_trial(device: str, name: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield from Checks(name, device, Path(folder)).all()
