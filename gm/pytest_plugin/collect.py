"""`--gm-cases`: each `@gm.case` as a test."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any

import pytest

from gm.errors import GmError
from gm.pytest_plugin.session import Session
from gm.report.text import message


class CaseCollection:
    def __init__(self, session: Session) -> None:
        self._session = session

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """The cases join whatever else is collected: case files are rarely below `testpaths`."""
        report = yield
        if isinstance(collector, pytest.Session):
            try:
                name = self._session.store.project.goldens.name
            except GmError as error:
                raise pytest.UsageError(f"--gm-cases: {error}") from error
            report.result.append(Cases.from_parent(collector, name=name, nodeid=name, gm=self._session))
        return report

    def pytest_pycollect_makemodule(self, module_path: Any, parent: pytest.Collector) -> pytest.Collector | None:
        """A case file that is named on the command line is not imported a second time."""
        project = self._session.project
        return (
            _Nothing.from_parent(parent, path=module_path) if project and module_path in project.case_files() else None
        )


class _Nothing(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        return iter(())


class Cases(pytest.Collector):
    def __init__(self, *, gm: Session, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.gm = gm

    def collect(self) -> Iterator[pytest.Item]:
        from gm.cases.discover import discover

        found = discover(self.gm.store.project)
        for name, text in found.errors.items():
            yield Failing.from_parent(self, name=name, text=text)
        for name, case in found.cases.items():
            yield CaseItem.from_parent(self, name=name, case=case, gm=self.gm)
        if self.config.getoption("gm_strict") and not self.gm.ledger.request.policy.records:
            from gm.workflows.orphans.unreached import without_a_case

            store = self.gm.store
            for result in without_a_case(store, store.scan()[0], found):
                if result.unchecked:
                    yield Failing.from_parent(self, name=result.case, text=message(result.strictly()))


class Failing(pytest.Item):
    """A failing test and not a collection error, which would keep the other cases from running."""

    def __init__(self, *, text: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._text = text

    def runtest(self) -> None:
        pytest.fail(self._text, pytrace=False)

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, self.name


class CaseItem(pytest.Item):
    def __init__(self, *, case: Any, gm: Session, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._case, self._gm = case, gm

    def runtest(self) -> None:
        from gm.environment.detect import resolve_device
        from gm.run.state import GlobalRandom
        from gm.workflows.check.case import check_case

        ledger, device = self._gm.ledger, resolve_device()
        random = GlobalRandom(device)
        try:
            checks = check_case(self._gm.store, self._case, device, ledger.request)
        finally:
            random.restore()
        for checked in checks:
            ledger.add(self, checked)
        records = ledger.request.policy.records
        if failed := [item.result for item in checks if item.result.failed and not (records and item.candidates)]:
            pytest.fail("\n".join(map(message, failed if records else ledger.advised(checks))), pytrace=False)
        if all(checked.result.status == "unsupported" for checked in checks):
            pytest.skip(f"gm: {checks[0].result.message}")

    def reportinfo(self) -> tuple[Any, int, str]:
        return self._case.place[0], self._case.place[1] - 1, self.name
