"""Accounting for the goldens that tests own and did not check: for `--gm-strict`, and for the command line."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import pytest

from gm.result import Result, not_checked
from gm.store.store import Store
from gm.workflows.pytest_child.collect import CollectedTests, skip_reason
from gm.workflows.pytest_child.run import FILE_GONE

# Nothing but its words tells that a test, or one of its checks, waits for other hardware.
_HARDWARE = re.compile(r"cuda|gpu|accelerator|rocm|\bhip\b|mps\b|xpu|sm_?\d|capability", re.IGNORECASE)


class Audit:
    def __init__(self, store: Store, owners: Mapping[str, str]) -> None:
        """`owners` are the cases to account for, each with its test."""
        self._store = store
        self._cases: dict[str, list[str]] = {}  # by test
        for case, test in owners.items():
            self._cases.setdefault(test, []).append(case)

    def has(self, test: str) -> bool:
        return test in self._cases

    def unreached(self, test: str, reached: Collection[str]) -> list[str]:
        return [case for case in self._cases.get(test, ()) if case not in reached]

    def skipped(self, case: str, test: str, report: pytest.TestReport) -> Result:
        verb = "was expected to fail" if hasattr(report, "wasxfail") else "was skipped"
        return self._skipped(case, test, f"its test {verb}", skip_reason(report))

    def not_made(self, case: str, test: str, message: str = "its test no longer makes this check") -> Result:
        """For a test that passed, or that no longer has these parameters."""
        backends = {backend for backend, _ in self._accelerators(case)}
        if backends and self._here[0] not in backends:
            source = _source_of(self._store.project.root, test)
            if source and _HARDWARE.search(case + source):
                return not_checked(case, test, None, "its test makes this check only on other hardware")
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
                elif str(file) in tests.complete_files:
                    yield self.not_made(case, test, "its test is gone")
                elif also_left_out and tests.broken.isdisjoint(map(str, (file, *file.parents))):
                    yield self._skipped(case, test, "pytest's settings ignore its test file", "")

    def _skipped(self, case: str, test: str, what: str, reason: str) -> Result:
        platforms = self._accelerators(case)
        is_for_others = bool(platforms) and self._here not in platforms and _HARDWARE.search(f"{case} {reason}")
        return not_checked(case, test, None if is_for_others else "skipped", what + f" ({reason})" * bool(reason))

    def _accelerators(self, case: str) -> set[tuple[str, str]]:
        return {entry.key.platform for entry in self._store.entries(case) if entry.key.backend != "cpu"}

    @functools.cached_property
    def _here(self) -> tuple[str, str]:
        from gm.environment.detect import detect_key, resolve_device

        return detect_key(resolve_device(), "fp32").platform


def _source_of(root: Path, test: str) -> str:
    """A test function with its decorators. Empty if its file does not define it."""
    file, *_, name = test.partition("[")[0].split("::")
    nodes = ast.walk(ast.parse((root / file).read_bytes()))
    return "\n".join(ast.unparse(node) for node in nodes if isinstance(node, ast.FunctionDef) and node.name == name)
