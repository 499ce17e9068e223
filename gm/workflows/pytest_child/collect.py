"""Asking pytest which tests exist, and which of them would run. This module is also the plugin that answers."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from gm.config import Project
from gm.workflows.pytest_child.run import run_pytest

if TYPE_CHECKING:
    import pytest

_REPORT_VARIABLE = "GM_COLLECTED_TESTS"


class CollectedTests(msgspec.Struct):
    """Tests as their file's resolved path, then their classes and their name, joined by `::`."""

    collected: set[str] = set()
    selected: set[str] = set()
    complete_files: set[str] = set()  # collected with nothing in them skipped or broken
    skipped_files: dict[str, str] = {}  # with the reason
    broken: set[str] = set()  # files and folders that could not be collected


def collect_tests(project: Project, files: Sequence[Path]) -> CollectedTests:
    """Nothing counts as collected if pytest does not get that far."""
    if not files:
        return CollectedTests()
    with tempfile.TemporaryDirectory(prefix="gm-") as folder:
        report = Path(folder) / "tests.json"
        arguments = ["--collect-only", "--maxfail=0", "-p", __name__, *map(str, files)]
        run_pytest(project, arguments, {_REPORT_VARIABLE: str(report)})
        return msgspec.json.decode(report.read_bytes(), type=CollectedTests) if report.exists() else CollectedTests()


class CollectionListener:
    """A plugin that notes what pytest collects, and then calls `done`."""

    def __init__(self, done: Callable[[CollectedTests], object]) -> None:
        self._done, self._tests = done, CollectedTests()
        self._files: dict[str, str] = {}  # by node id
        self._incomplete: set[str] = set()

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        self._files[collector.nodeid] = str(collector.path.resolve())

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if file := self._files.get(report.nodeid):
            (self._tests.complete_files if report.passed else self._incomplete).add(file)
            if report.failed:
                self._tests.broken.add(file)
            if report.skipped:
                self._tests.skipped_files[file] = skip_reason(report)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._tests.collected.add(_id_of(item))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._tests.selected = set(map(_id_of, session.items))
        self._tests.complete_files -= self._incomplete
        self._done(self._tests)


def pytest_configure(config: pytest.Config) -> None:
    report = Path(os.environ[_REPORT_VARIABLE])
    config.pluginmanager.register(CollectionListener(lambda tests: report.write_bytes(msgspec.json.encode(tests))))


def skip_reason(report: pytest.CollectReport | pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped").lstrip(": ")
    return getattr(report, "wasxfail", "")


def _id_of(item: pytest.Item) -> str:
    import pytest

    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return "::".join([str(item.path.resolve()), *classes, item.name])
