"""The checks of one pytest run: held while their test runs, then collected, accepted and summed up."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import msgspec
import pytest

from gm.choice import Choice
from gm.errors import GmError
from gm.names import matches
from gm.pytest_plugin.audit import Audit
from gm.pytest_plugin.summary import summary
from gm.result import ErrorText, Result, Status, not_checked
from gm.store.pending import Pending
from gm.store.store import Store
from gm.workflows.project.size import size_hint
from gm.workflows.pytest_child.collect import CollectedTests, skip_reason
from gm.workflows.pytest_child.run import NOT_RUN, ChildRequest, Turn
from gm.workflows.request import Decision, Policy, Request

if TYPE_CHECKING:
    from gm.workflows.check.candidate import Checked


# Options of pytest that leave tests out, and those of pytest-split and pytest-shard.
_SELECTING = re.compile(r"-[qsvx]*[km]|--(deselect|ignore|sw|stepwise|splits|shard-id)")


@dataclass
class RunningCheck:
    """A check whose test is still running."""

    checked: Checked
    is_skipped: bool = False  # its subtest was


@dataclass
class _Running:
    checks: list[RunningCheck] = field(default_factory=list)
    taken: set[str] = field(default_factory=set)
    left_out: set[str] = field(default_factory=set)  # checks that the command line did not ask for
    reports: list[pytest.TestReport] = field(default_factory=list)  # each subtest's, and then the test's own
    reported: int = 0  # how many checks there were at the last report
    marks_skips: bool = False  # the test itself says which checks belong to a skipped subtest
    is_unsupported: bool = False  # gm itself skipped it, for a precision that this device lacks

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
            not option("gm_no_candidates"),
        )
        self._store, self._decision = store, Decision(option("gm_reason"), choice)
        self._from_parent = msgspec.json.decode(request_file.read_bytes(), type=ChildRequest) if request_file else None
        self._config, self._is_strict = config, option("gm_strict") and not self._from_parent and not policy.records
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
        return self._audit.has(self.test_id(item))

    def note_marks(self, item: pytest.Item) -> None:
        self._audit.note_marks(self.test_id(item), item)

    def wants(self, case: str, precision: str) -> bool:
        """The command line can ask for one check of a test and not for its others."""
        request = self.request
        return matches(case, request.cases) and precision in (request.precisions or (precision,))

    def leave_out(self, item: pytest.Item, case: str) -> None:
        """Note that a test came to a check which was not asked for, so that its golden does not count as unchecked."""
        item.stash.setdefault(_RUNNING, _Running()).left_out.add(case)

    def names_taken(self, item: pytest.Item) -> set[str]:
        """Those of a test's checks so far, under either name of the fixture."""
        return item.stash.setdefault(_RUNNING, _Running()).taken

    def skip(self, item: pytest.Item, reason: str) -> NoReturn:
        """Skip a test that this device cannot run, which `--gm-strict` does not hold against it."""
        item.stash.setdefault(_RUNNING, _Running()).is_unsupported = True
        pytest.skip(f"gm: {reason}")

    def add(self, item: pytest.Item, checked: Checked) -> None:
        self.checks_of(item).append(RunningCheck(checked))

    def advised(self, checks: Sequence[Checked]) -> list[Result]:
        """The failures of a case with the choices that would record all of its precisions. That takes their files."""
        from gm.workflows.accept.rehearsal import Rehearsals

        saved, rehearsals = [each.save(self._pending, self.request.policy) for each in checks], Rehearsals(self._store)
        return [rehearsals.with_choices(result) for result in saved if result.failed]

    def checks_of(self, item: pytest.Item, *, marks_skips: bool = False) -> list[RunningCheck]:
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
        results += self._unreached(item, running, setback or skip, any(result.failed for result in results))
        running.checks.clear()  # this frees the tensors
        del item.stash[_RUNNING]  # and lets a rerun start afresh
        return msgspec.json.encode(results).decode() if results else None

    def uncollected(self, tests: CollectedTests) -> str:
        """As JSON, the results of the goldens whose tests will not run, unless the user has just left them out."""
        is_chosen = any(_SELECTING.match(str(word)) for word in self._config.invocation_params.args)
        results = self._audit.uncollected(tests, also_left_out=not is_chosen)
        return msgspec.json.encode(list(results)).decode()

    def receive(self, results: str) -> None:
        found = msgspec.json.decode(results, type=list[Result])
        self._results += [result.strictly() for result in found] if self._is_strict else found
        self._tell_parent(results)

    def note_error(self, report: pytest.CollectReport) -> None:
        self.receive(msgspec.json.encode([_error_text(report).result(report.nodeid)]).decode())

    def note_turn(self, item: pytest.Item, *, has_ended: bool) -> None:
        self._tell_parent(msgspec.json.encode(Turn(self.test_id(item), has_ended)).decode())

    def finish(self, *, is_cut_short: bool) -> bool:
        """Accept what was recorded. False if something is left that makes the run fail."""
        if not is_cut_short:
            self._tell_parent("null")
        if self._is_strict:
            return not any(result.failed for result in self._results)  # even one that its test caught or expected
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
        self._notes += filter(None, [size_hint(self._store, self._results)])
        return not any(result.failed for result in self._results)

    def summary(self) -> list[str]:
        return summary(self._results, self._notes, records=self.request.policy.records)

    @functools.cached_property
    def _audit(self) -> Audit:
        """Under `--gm-strict` it covers the goldens of the folders, files and tests that pytest was given."""
        if self._from_parent or not self._is_strict:
            return Audit(self._store, self._from_parent.owners if self._from_parent else {})
        root, here = self._store.project.root, self._config.invocation_params.dir
        parts = (argument.partition("::") for argument in self._config.args)
        given = [((here / path).resolve(), inner) for path, _, inner in parts]

        def is_given(test: str) -> bool:
            file, _, name = test.partition("::")
            path = (root / file).resolve()
            return any(path.is_relative_to(top) and matches(name, [inner] * bool(inner)) for top, inner in given)

        owners = {case: entries[0].meta.test for case, entries in self._store.scan()[0].items()}
        return Audit(self._store, {case: test for case, test in owners.items() if test and is_given(test)})

    def _tell_parent(self, line: str) -> None:
        if self._from_parent:
            with Path(self._from_parent.report).open("ab") as report:
                report.write(line.encode() + b"\n")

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

    def _unreached(
        self, item: pytest.Item, running: _Running, stop: pytest.TestReport | None, has_failed_check: bool
    ) -> list[Result]:
        """The goldens that a test did not get to. For the command line, a test that fails by itself is an error."""
        if not self._from_parent and not self._is_strict:
            return []
        test = self.test_id(item)
        cases = self._audit.unreached(test, {held.checked.result.case for held in running.checks} | running.left_out)
        if stop is None and all(report.when != "call" for report in running.reports):
            return [ErrorText(NOT_RUN).result(case, test=test) for case in cases]
        if stop is None:
            return [self._audit.not_made(case, test) for case in cases]
        if stop.skipped and running.is_unsupported:
            return [not_checked(case, test, None, skip_reason(stop)) for case in cases]
        if stop.skipped:
            return [self._audit.skipped(case, test, stop) for case in cases]
        if has_failed_check or not self._from_parent:
            return [not_checked(case, test, None, "its test failed before this check") for case in cases]
        return [_error_text(stop).result(case, test=test) for case in cases or [test]]


def _error_text(report: pytest.TestReport | pytest.CollectReport) -> ErrorText:
    """Of a file that does not import, pytest gives only text, in which it marks the exception."""
    text, crash = report.longreprtext, getattr(report.longrepr, "reprcrash", None)
    marked = [line[1:].strip() for line in text.splitlines() if line.startswith("E ")]
    raised = crash.message if crash else next(reversed(marked), None)
    return ErrorText(text, getattr(report, "gm_hint", raised))
