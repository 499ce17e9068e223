"""The checks of one pytest run: held while their test runs, then collected, accepted and summed up."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import pytest

from gm.choice import Choice
from gm.errors import GmError
from gm.names import matches
from gm.report.text import headline, message, tally
from gm.result import Result, Status
from gm.store.pending import Pending
from gm.store.store import Store
from gm.workflows.pytest_child.run import ChildRequest
from gm.workflows.request import Decision, Policy, Request

if TYPE_CHECKING:
    from gm.workflows.check.candidate import Checked

_WARNED_SHOWN = 20  # a suite of 16-bit values warns of every check


@dataclass
class Held:
    """A check whose test is still running."""

    checked: Checked
    is_skipped: bool = False  # its subtest was


@dataclass
class _Running:
    checks: list[Held] = field(default_factory=list)
    taken: set[str] = field(default_factory=set)
    reports: list[pytest.TestReport] = field(default_factory=list)  # each subtest's, and then the test's own
    reported: int = 0  # how many checks there were at the last report
    marks_skips: bool = False  # the test itself says which checks belong to a skipped subtest

    def setback(self) -> pytest.TestReport | None:
        """The first phase that did not pass. A skipped subtest is none."""
        subtests = [report for report in self.reports if report.when == "call"][:-1]
        own = (each for each in self.reports if not (each.skipped and any(each is sub for sub in subtests)))
        return next((report for report in own if not report.passed), None)


_RUNNING = pytest.StashKey[_Running]()


class Ledger:
    def __init__(self, config: pytest.Config, store: Store, request_file: Path | None) -> None:
        option = config.getoption
        choice: Choice | None = "supersede" if option("gm_supersede") else "diverge" if option("gm_diverge") else None
        policy = Policy(
            "regenerate" if option("gm_regenerate") else "verify",
            option("gm_exact"),
            not option("gm_no_diagnose"),
            choice,
            True if option("gm_deep") else False if option("gm_no_deep") else None,
        )
        self._store, self._decision = store, Decision(option("gm_reason"), choice)
        self._from_parent = msgspec.json.decode(request_file.read_bytes(), type=ChildRequest) if request_file else None
        self._tests = set(self._from_parent.owners.values()) if self._from_parent else set()
        self._pending = Pending(store.project.pending)
        self._results: list[Result] = []
        self._notes: list[str] = []
        self._files: dict[Path, str] = {}
        self.request = self._from_parent.request if self._from_parent else Request(policy)

    def test_id(self, item: pytest.Item) -> str:
        """The node id from the project's root, whatever pytest's rootdir is, and without an xdist group."""
        classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
        if item.path not in self._files:
            self._files[item.path] = self._store.project.show(item.path.resolve())
        return "::".join([self._files[item.path], *classes, item.name])

    def is_asked_for(self, item: pytest.Item) -> bool:
        return self.test_id(item) in self._tests

    def wants(self, case: str, precision: str) -> bool:
        """The command line can ask for one check of a test and not for its others."""
        request = self.request
        return matches(case, request.cases) and precision in (request.precisions or (precision,))

    def names_taken(self, item: pytest.Item) -> set[str]:
        """Those of a test's checks so far, under either name of the fixture."""
        return item.stash.setdefault(_RUNNING, _Running()).taken

    def add(self, item: pytest.Item, checked: Checked) -> None:
        self.checks_of(item).append(Held(checked))

    def checks_of(self, item: pytest.Item, *, marks_skips: bool = False) -> list[Held]:
        running = item.stash.setdefault(_RUNNING, _Running())
        running.marks_skips |= marks_skips
        return running.checks

    def close_phase(self, item: pytest.Item, report: pytest.TestReport) -> str | None:
        """After a test's last phase, write its candidates and return its results as JSON."""
        running = item.stash.setdefault(_RUNNING, _Running())
        for held in running.checks[running.reported :] if report.skipped and not running.marks_skips else ():
            held.is_skipped = True
        running.reports.append(report)
        running.reported = len(running.checks)
        if report.when != "teardown":
            return None
        setback, skip = running.setback(), next((each for each in running.reports if each.skipped), None)
        results = [self._saved(held.checked, setback or (skip if held.is_skipped else None)) for held in running.checks]
        if self._from_parent and (stop := setback or skip) and not any(result.failed for result in results):
            results += self._stopped(item, stop, {result.case for result in results})
        running.checks.clear()  # this frees the tensors
        del item.stash[_RUNNING]  # and lets a rerun start afresh
        return msgspec.json.encode(results).decode() if results else None

    def receive(self, results: str) -> None:
        self._results += msgspec.json.decode(results, type=list[Result])

    def note_error(self, name: str, text: str) -> None:
        self._results.append(Result(case=name, precision=None, status="error", message=text))

    def finish(self) -> bool:
        """Accept what was recorded. False if something is left that makes the run fail."""
        if self._from_parent:
            Path(self._from_parent.report).write_bytes(msgspec.json.encode(self._results))
        if self._from_parent or not self.request.policy.records:
            return True
        from gm.workflows.accept.apply import left_pending, settle

        try:
            obstacle = self._store.why_read_only()
            self._results = (
                left_pending(self._results) if obstacle else settle(self._store, self._results, self._decision)
            )
        except GmError as error:
            self._results, self._notes = left_pending(self._results), [f"{error} Then run `gm accept`."]
            return False
        if obstacle:
            self._notes.append(f"As {obstacle}, the candidates stay in {self._pending.folder}, for `gm accept --from`.")
        return not any(result.failed for result in self._results)

    def summary(self) -> list[str]:
        """Under verify a failure has its own report already."""
        if not self._results:
            return []
        lines, records = [], self.request.policy.records
        warned = [result for result in self._results if result.warnings and not result.failed]
        shown = set(map(id, warned[:_WARNED_SHOWN]))
        for result in self._results:
            if (result.failed and records) or id(result) in shown:
                lines += message(result).splitlines()
            elif result.status == "written":
                lines.append(f"written {headline(result)}")
        if len(warned) > _WARNED_SHOWN:
            lines.append(f"{len(warned) - _WARNED_SHOWN} more checks have warnings, which `gm verify` shows.")
        if not records and any(result.candidates for result in self._results):
            lines.append("Candidates were left: `gm review` shows them, and `gm accept` makes them goldens.")
        environments = dict.fromkeys(
            msgspec.structs.replace(r.key, libraries={}).environment for r in self._results if r.key
        )
        return [*lines, *self._notes, f"gm: {tally(self._results)} on {'; '.join(environments) or 'no device'}"]

    def _saved(self, checked: Checked, setback: pytest.TestReport | None) -> Result:
        policy = self.request.policy
        if setback is None or not policy.records or not checked.candidates:
            return checked.save(self._pending, policy)
        note = f"Not recorded, because the test {'was skipped or expected to fail' if setback.skipped else 'failed'}."
        status: Status = "unsupported" if setback.skipped else "error"
        return Result(
            case=checked.result.case,
            test=checked.result.test,
            precision=checked.result.precision,
            status=status,
            message=note,
        )

    def _stopped(self, item: pytest.Item, setback: pytest.TestReport, seen: set[str]) -> list[Result]:
        """For the command line: a test that fails by itself is an error, and a skipped one checks nothing."""
        assert self._from_parent is not None
        test = self.test_id(item)
        unreached = [case for case, owner in self._from_parent.owners.items() if owner == test and case not in seen]
        if setback.skipped:
            return [
                Result(case=case, test=test, precision=None, status="unsupported", message="its test was skipped")
                for case in unreached
            ]
        return [
            Result(case=case, test=test, precision=None, status="error", message=setback.longreprtext)
            for case in unreached or [test]
        ]
