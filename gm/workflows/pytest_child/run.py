"""Goldens that tests own, checked by running those tests in a subprocess."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gm.config import Project
from gm.result import Result
from gm.schema import Value
from gm.workflows import CHILD_REQUEST_VARIABLE
from gm.workflows.crashes import is_plumbing
from gm.workflows.request import Request

_LINES_SHOWN = 30
_OPTIONS = ("-q", "--maxfail=0", "--continue-on-collection-errors")
_FINISHED = (0, 1, 5)  # pytest's exit codes for passed, failed, and no tests
_NOT_MADE = "its test no longer makes this check; `gm prune` removes the golden"

Owners = Mapping[str, str]  # case: test


class ChildRequest(Value, frozen=True):
    """What the plugin does for the command line: it checks, leaves candidates and reports, and accepts nothing."""

    request: Request
    owners: dict[str, str]
    report: str  # the file for the results


@dataclass(frozen=True)
class ChildRun:
    """What came of one pytest process."""

    owners: Owners
    reported: Sequence[Result]
    crash: str | None = None  # how pytest stopped, if it did not finish

    @property
    def not_made(self) -> list[str]:
        """The cases that no test checked. After an error that belongs to no case, that cannot be told."""
        if self.crash or any(r.status == "error" and r.case not in self.owners for r in self.reported):
            return []
        seen = {result.case for result in self.reported}
        return [case for case in self.owners if case not in seen]

    def results(self, *, blame: bool = False) -> list[Result]:
        """A golden whose test is gone is `unsupported`. With `blame`, a crash is the error of every case."""
        results = [*self.reported]
        for case in self.not_made:
            test = self.owners[case]
            results.append(Result(case=case, test=test, precision=None, status="unsupported", message=_NOT_MADE))
        if self.crash:
            blamed: Mapping[str, str | None] = self.owners if blame else {"pytest": None}
            results += [
                Result(case=case, test=test, precision=None, status="error", message=self.crash)
                for case, test in blamed.items()
            ]
        return results


def check_owned(project: Project, request: Request, owners: Owners) -> list[Result]:
    return run_tests(project, request, owners).results()


def check_owned_apart(project: Project, request: Request, owners: Owners) -> list[Result]:
    """If one test takes pytest or the CUDA context down, each test that it cost gets a process of its own."""
    run = run_tests(project, request, owners)
    results = run.results()
    errors = [result for result in results if result.status == "error"]
    if not run.crash and not any(map(_is_cuda_error, errors)):
        return results
    finished = {result.test for result in results} - {error.test for error in errors}
    results = [result for result in results if result.test and result.test in finished]
    for test in dict.fromkeys(test for test in owners.values() if test not in finished):
        own = {case: owner for case, owner in owners.items() if owner == test}
        results += run_tests(project, request, own).results(blame=True)
    return results


def run_tests(project: Project, request: Request, owners: Owners, *, use_pending: bool = True) -> ChildRun:
    """Run the tests that own some goldens. Without `use_pending`, no candidate is left and none is withdrawn."""
    files = sorted({file for test in owners.values() if (project.root / (file := test.partition("::")[0])).is_file()})
    if not files:
        return ChildRun(owners, ())
    with tempfile.TemporaryDirectory(prefix="gm-") as folder:
        report, asked = Path(folder) / "results.json", Path(folder) / "request.json"
        asked.write_bytes(msgspec.json.encode(ChildRequest(request, dict(owners), str(report))))
        variables = {CHILD_REQUEST_VARIABLE: str(asked)}
        variables |= {"GM_DEVICE": request.device} if request.device else {}
        variables |= {} if use_pending else {"GM_PENDING_DIR": str(Path(folder) / "pending")}
        plugin = ["-p", "gm"] if os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD") else []
        done = run_pytest(project, [*_OPTIONS, *plugin, *(f"./{file}" for file in files)], variables)
        has_finished = report.exists() and done.returncode in _FINISHED
        results = msgspec.json.decode(report.read_bytes(), type=list[Result]) if report.exists() else []
    if has_finished:
        return ChildRun(owners, results)
    stopped = f"pytest stopped with exit code {done.returncode} before it had finished the tests that own goldens:"
    lines = [line for line in done.stdout.strip().splitlines() if not is_plumbing(line)]
    return ChildRun(owners, results, "\n".join([stopped, *lines[-_LINES_SHOWN:]]))


def run_pytest(
    project: Project, arguments: Sequence[str], variables: Mapping[str, str]
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", "pytest", *arguments],
        cwd=project.root,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def _is_cuda_error(result: Result) -> bool:
    """The text is torch's own, whose older releases raise a plain RuntimeError."""
    return "CUDA error" in (result.message or "")
