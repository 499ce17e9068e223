"""gm's part in one pytest run. Results travel on test reports, so that under xdist the controller accepts once."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from gm.activity import ProgressLog, observed_by
from gm.cases import streams
from gm.errors import GmError
from gm.workflows import CHILD_REQUEST_VARIABLE

if TYPE_CHECKING:
    from gm.config import Project
    from gm.pytest_plugin.ledger import Ledger
    from gm.store.store import Store
    from gm.workflows.pytest_child.collect import CollectedTests

SESSION = pytest.StashKey["Session"]()
_RESULTS_ATTRIBUTE = "gm_results"
_NO_FAILURE = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


class Session:
    def __init__(self, config: pytest.Config) -> None:
        option = config.getoption
        if option("gm_supersede") and option("gm_diverge"):
            raise pytest.UsageError("Give --gm-supersede or --gm-diverge, not both.")
        if option("gm_deep") and option("gm_no_deep"):
            raise pytest.UsageError("Give --gm-deep or --gm-no-deep, not both.")
        if not option("gm_regenerate") and (option("gm_reason") or option("gm_supersede") or option("gm_diverge")):
            raise pytest.UsageError("--gm-reason, --gm-supersede and --gm-diverge go with --gm-regenerate.")
        if option("gm_regenerate") and option("gm_no_candidates"):
            raise pytest.UsageError("--gm-regenerate records through candidates. Remove --gm-no-candidates.")
        self.config = config
        self.request_file = os.environ.get(CHILD_REQUEST_VARIABLE)
        self._is_worker = hasattr(config, "workerinput")
        self._has_uncollected = False
        self._is_cut_short = False
        self._audits = bool(self.request_file) or option("gm_strict")

    def pytest_sessionstart(self) -> None:
        if not self._audits:
            return
        from gm.workflows.pytest_child.collect import CollectionListener

        try:
            self.ledger  # noqa: B018 (without a project, --gm-strict has nothing to hold the tests to)
        except GmError as error:
            raise pytest.UsageError(f"--gm-strict: {error}") from error
        if not getattr(self.config.option, "lf", False):  # --last-failed hides tests from the collection
            self.config.pluginmanager.register(CollectionListener(self._note_collection))

    @functools.cached_property
    def project(self) -> Project | None:
        """The nearest one to the tests that were named, else to where pytest was started."""
        from gm.config import Project

        here = self.config.invocation_params.dir
        named = [here / argument.partition("::")[0] for argument in self.config.args[:1]]
        starts = [path if path.is_dir() else path.parent for path in named if os.path.exists(path)]  # noqa: PTH110
        return next(filter(None, map(Project.search, (*starts, here, self.config.rootpath))), None)

    @functools.cached_property
    def store(self) -> Store:
        from gm.config import Project
        from gm.store.store import Store

        return Store(self.project or Project.find(self.config.invocation_params.dir))

    @functools.cached_property
    def ledger(self) -> Ledger:
        from gm.pytest_plugin.ledger import Ledger

        return Ledger(self.config, self.store, Path(self.request_file) if self.request_file else None)

    def pytest_report_header(self) -> str | None:
        from gm.pytest_plugin.header import header

        try:
            return header() if self.project else None
        except GmError as error:  # a broken setting must not stop tests that use no golden
            return f"gm: {error}"

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if self._audits:
            self.ledger.note_marks(item)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if self.request_file:
            items[:] = [item for item in items if self.ledger.is_asked_for(item)]

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        streams.restart(collector.path.name)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if self.request_file and report.failed and not self._is_worker:
            self.ledger.note_error(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """The command line learns which test ended its process, also where xdist carries on without that worker."""
        if self.request_file:
            self.ledger.note_turn(item, has_ended=False)
        outcome = yield
        if self.request_file:
            self.ledger.note_turn(item, has_ended=True)
        return outcome

    def pytest_keyboard_interrupt(self) -> None:
        """pytest calls this for `pytest.exit` too, which can choose the exit code 0."""
        self._is_cut_short = True

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        """`gm.rand` gives a fixture the same values whichever test sets it up, and a test the same in any order."""
        streams.restart(fixturedef.argname)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        """As with other details, `-v` shows the progress of a slow check."""
        streams.restart()
        is_shown = self.config.getoption("verbose") > 0 and not self._is_worker
        with observed_by(ProgressLog(self._write_past_capture)) if is_shown else contextlib.nullcontext():
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._is_in_use and report.failed and call.excinfo and hasattr(report.longrepr, "addsection"):
            from gm.cases.tracked import pull_hint

            if hint := pull_hint(call.excinfo.value):
                report.longrepr.addsection("gm", hint)  # type: ignore[union-attr]
                report.gm_hint = hint  # type: ignore[attr-defined]
        if self._is_in_use and (results := self.ledger.close_phase(item, report)):
            setattr(report, _RESULTS_ATTRIBUTE, results)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not self._is_worker and (results := getattr(report, _RESULTS_ATTRIBUTE, None)):
            self.ledger.receive(results)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """xdist's controller collects nothing. Every worker collects the same, so one's account is enough."""
        results = getattr(node, "workeroutput", {}).get(_RESULTS_ATTRIBUTE)
        if results and not self._has_uncollected:
            self._has_uncollected = True
            self.ledger.receive(results)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._is_worker or not self._is_in_use:
            return
        if not self.ledger.finish(is_cut_short=self._is_cut_short) and session.exitstatus in _NO_FAILURE:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._is_in_use and (lines := self.ledger.summary()):
            terminalreporter.section("goldens")
            for line in lines:
                terminalreporter.line(line)

    def _write_past_capture(self, line: str) -> None:
        terminal, capture = map(self.config.pluginmanager.get_plugin, ("terminalreporter", "capturemanager"))
        if terminal:
            with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
                terminal.write_line(f"gm: {line}")
                terminal.flush()

    def _note_collection(self, tests: CollectedTests) -> None:
        results = self.ledger.uncollected(tests)
        if self._is_worker:
            self.config.workeroutput[_RESULTS_ATTRIBUTE] = results  # type: ignore[attr-defined]
        else:
            self.ledger.receive(results)

    @property
    def _is_in_use(self) -> bool:
        return "ledger" in vars(self)
