"""A pytest plugin for `gm prune`: it writes down which tests exist, and which of them would run."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    import pytest

CENSUS_VARIABLE = "GM_CENSUS"


class Census(msgspec.Struct):
    """Tests as their file's resolved path, then their classes and their name, joined by `::`."""

    collected: set[str] = set()
    selected: set[str] = set()
    complete_files: set[str] = set()  # collected with nothing in them skipped or broken


class _Taker:
    def __init__(self, report: Path) -> None:
        self._report, self._census = report, Census()
        self._files: dict[str, str] = {}  # by node id
        self._incomplete: set[str] = set()

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        self._files[collector.nodeid] = str(collector.path.resolve())

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if file := self._files.get(report.nodeid):
            (self._census.complete_files if report.passed else self._incomplete).add(file)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._census.collected.add(_id_of(item))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._census.selected = set(map(_id_of, session.items))
        self._census.complete_files -= self._incomplete
        self._report.write_bytes(msgspec.json.encode(self._census))


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Taker(Path(os.environ[CENSUS_VARIABLE])))


def _id_of(item: pytest.Item) -> str:
    import pytest

    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return "::".join([str(item.path.resolve()), *classes, item.name])
