"""Accounting for the goldens that tests own and did not check: for `--gm-strict`, and for the command line."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence

import pytest

from gm.key import Key
from gm.result import Result, Unchecked, not_checked
from gm.schema import Entry
from gm.store.store import Store
from gm.workflows.orphans.hardware import gpus_of, has_run_only_on_other_gpus
from gm.workflows.orphans.source import is_written
from gm.workflows.pytest_child.collect import CollectedTests, skip_reason
from gm.workflows.pytest_child.run import FILE_GONE

_GPU_MARKS = {"gpu", "cuda"}


class Audit:
    def __init__(self, store: Store, owners: Mapping[str, str]) -> None:
        """`owners` are the cases to account for, each with its test."""
        self._store = store
        self._cases: dict[str, list[str]] = {}  # by test
        for case, test in owners.items():
            self._cases.setdefault(test, []).append(case)
        self._marked_for_gpus: set[str] = set()
        self._switched_off: set[str] = set()

    def note_marks(self, test: str, item: pytest.Item) -> None:
        """As the test is collected, since hooks add a plain `skip` later to tests that wait for hardware."""
        for mark in item.iter_markers():
            if mark.name in _GPU_MARKS:
                self._marked_for_gpus.add(test)
            elif mark.name == "skip" or (mark.name == "xfail" and not mark.args and "condition" not in mark.kwargs):
                self._switched_off.add(test)

    def has(self, test: str) -> bool:
        return test in self._cases

    def unreached(self, test: str, reached: Collection[str]) -> list[str]:
        return [case for case in self._cases.get(test, ()) if case not in reached]

    def skipped(self, case: str, test: str, report: pytest.TestReport) -> Result:
        verb = "was expected to fail" if hasattr(report, "wasxfail") else "was skipped"
        return self._skipped(case, test, f"its test {verb}", skip_reason(report))

    def not_made(self, case: str, test: str, message: str = "its test no longer makes this check") -> Result:
        """For a test that passed, or that no longer has these parameters."""
        entries = self._store.entries(case)
        has_such_a_gpu = self._here.backend in {backend for backend, _ in gpus_of(entries)}
        if not has_such_a_gpu and self._waits_for_hardware(entries, test):
            return not_checked(case, test, None, "its test has made this check only on other hardware")
        return not_checked(case, test, "no check", message)

    def uncollected(self, tests: CollectedTests, *, also_left_out: bool) -> Iterator[Result]:
        """The goldens whose tests will not run at all."""
        for test, cases in self._cases.items():
            name, _, inner = test.partition("::")
            file = (self._store.project.root / name).resolve()
            for case in cases if f"{file}::{inner}" not in tests.selected else ():
                if f"{file}::{inner}" in tests.collected:
                    if also_left_out:
                        yield self._skipped(case, test, "pytest's settings deselect its test", "")
                elif not file.is_file():
                    yield not_checked(case, test, "no check", FILE_GONE)
                elif str(file) in tests.skipped_files:
                    yield self._skipped(case, test, "its test file was skipped", tests.skipped_files[str(file)])
                elif str(file) in tests.complete_files and not is_written(self._store.project.root, test):
                    yield not_checked(case, test, "no check", "its test is gone")
                elif str(file) in tests.complete_files:
                    yield self.not_made(case, test, "its test is gone")
                elif also_left_out and tests.broken.isdisjoint(map(str, (file, *file.parents))):
                    yield self._skipped(case, test, "pytest's settings ignore its test file", "")

    def _skipped(self, case: str, test: str, what: str, reason: str) -> Result:
        why: Unchecked | None = None if self._waits_for_hardware(self._store.entries(case), test) else "skipped"
        return not_checked(case, test, why, what + f" ({reason})" * bool(reason))

    def _waits_for_hardware(self, entries: Sequence[Entry], test: str) -> bool:
        if test in self._marked_for_gpus and self._here.backend == "cpu":
            return True
        return test not in self._switched_off and has_run_only_on_other_gpus(entries, self._here)

    @functools.cached_property
    def _here(self) -> Key:
        from gm.environment.detect import detect_key, resolve_device

        return detect_key(resolve_device(), "fp32")
