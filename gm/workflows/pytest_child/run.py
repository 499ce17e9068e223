"""Goldens that tests own, checked by running those tests in a subprocess."""

from __future__ import annotations

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec

from gm.config import Project
from gm.result import Result, not_checked
from gm.schema import Value
from gm.workflows import CHILD_REQUEST_VARIABLE
from gm.workflows.crashes import is_plumbing
from gm.workflows.request import OnResult, Request

_LINES_SHOWN = 30
_OPTIONS = ("-q", "--maxfail=0", "--continue-on-collection-errors")
_FINISHED = (0, 1, 5)  # pytest's exit codes for passed, failed, and no tests
_POLL_SECONDS = 0.2  # results that look live
FILE_GONE = "its test file is gone"
NOT_RUN = "pytest did not run its test. Look in `addopts` and PYTEST_ADDOPTS for an option such as --collect-only."

Owners = Mapping[str, str]  # case: test


class ChildRequest(Value, frozen=True):
    """What the plugin does for the command line: it checks, leaves candidates and reports, and accepts nothing."""

    request: Request
    owners: dict[str, str]
    report: str  # the file to which it adds each test's results, as a line of JSON


class Turn(Value, frozen=True):
    """A line of the report that says that a test starts, or has ended."""

    test: str
    has_ended: bool = False


@dataclass(frozen=True)
class ChildRun:
    """What came of one pytest process."""

    owners: Owners
    reported: Sequence[Result]
    crash: str | None = None  # how pytest stopped, if it did not finish

    @property
    def not_made(self) -> list[str]:
        """The cases whose tests are gone, or pass without making their check."""
        return [result.case for result in self.reported if result.unchecked == "no check"]

    def crashed(self, *, blame: bool = False) -> list[Result]:
        """The crash as a result, if there was one. With `blame`, it is the error of every case."""
        blamed: Mapping[str, str | None] = self.owners if blame else {"pytest": None}
        return [
            Result(case=case, test=test, precision=None, status="error", message=self.crash)
            for case, test in blamed.items()
            if self.crash
        ]


def _ignore(_: Result) -> None:
    pass


def check_owned(project: Project, request: Request, owners: Owners, found: OnResult = _ignore) -> list[Result]:
    run = run_tests(project, request, owners, found)
    for result in run.crashed():
        found(result)
    return [*run.reported, *run.crashed()]


def check_owned_apart(project: Project, request: Request, owners: Owners) -> list[Result]:
    """If one test takes pytest or the CUDA context down, each test that it cost gets a process of its own."""
    run = run_tests(project, request, owners)
    results = list(run.reported)
    errors = [result for result in results if result.status == "error"]
    if not run.crash and not any(map(_is_cuda_error, errors)):
        return results
    finished = {result.test for result in results} - {error.test for error in errors}
    results = [result for result in results if result.test and result.test in finished]
    for test in dict.fromkeys(test for test in owners.values() if test not in finished):
        own = {case: owner for case, owner in owners.items() if owner == test}
        alone = run_tests(project, request, own)
        results += alone.crashed(blame=True) or alone.reported
    return results


def run_tests(
    project: Project, request: Request, owners: Owners, found: OnResult = _ignore, *, use_pending: bool = True
) -> ChildRun:
    """Run the tests that own some goldens. Without `use_pending`, no candidate is left and none is withdrawn."""
    present = {case: test for case, test in owners.items() if (project.root / test.partition("::")[0]).is_file()}
    results = [not_checked(case, test, "no check", FILE_GONE) for case, test in owners.items() if case not in present]
    for result in results:
        found(result)
    if not present:
        return ChildRun(owners, results)
    with tempfile.TemporaryDirectory(prefix="gm-") as folder:
        report, asked, log = (Path(folder) / name for name in ("results.jsonl", "request.json", "log"))
        asked.write_bytes(msgspec.json.encode(ChildRequest(request, present, str(report))))
        variables = {CHILD_REQUEST_VARIABLE: str(asked)}
        variables |= {"GM_DEVICE": request.device} if request.device else {}
        variables |= {} if use_pending else {"GM_PENDING_DIR": str(Path(folder) / "pending")}
        plugin = ["-p", "gm"] if os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD") else []
        files = sorted({"./" + test.partition("::")[0] for test in present.values()})
        with (
            report.open("x+b") as lines,
            _started(project, [*_OPTIONS, *plugin, *files], variables, log) as child,
        ):
            reader = _Reader(lines, found)
            reader.follow(child)
        results += reader.results
        if reader.has_ended and not reader.running and child.returncode in _FINISHED:
            for result in _never_run(present, reader):
                found(result)
                results.append(result)
            return ChildRun(owners, results)
        printed = [line for line in log.read_text(errors="replace").strip().splitlines() if not is_plumbing(line)]
    tests = sorted(reader.running)
    when = f"while it ran {', '.join(tests)}" if tests else "before it had finished the tests that own goldens"
    stopped = f"pytest stopped with exit code {child.returncode} {when}:"
    again = f"To see it happen: {shlex.join(['pytest', *(['./' + test for test in tests] or files)])}"
    return ChildRun(owners, results, "\n".join([stopped, *printed[-_LINES_SHOWN:], again]))


def _never_run(owners: Owners, reader: _Reader) -> list[Result]:
    """The goldens that nothing accounts for, unless a file that does not import has failed the run already."""
    if any(result.status == "error" for result in reader.results):
        return []
    told = {result.case for result in reader.results}
    return [
        Result(case=case, test=test, precision=None, status="error", message=NOT_RUN)
        for case, test in owners.items()
        if case not in told and test not in reader.started
    ]


def run_pytest(
    project: Project, arguments: Sequence[str], variables: Mapping[str, str]
) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory(prefix="gm-") as folder:
        log = Path(folder) / "log"
        with _started(project, arguments, variables, log) as child:
            return subprocess.CompletedProcess(child.args, child.wait(), log.read_text(errors="replace"))


@contextlib.contextmanager
def _started(
    project: Project, arguments: Sequence[str], variables: Mapping[str, str], log: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """A pytest process, which is killed if it outlives the context."""
    command, env = [sys.executable, "-m", "pytest", *arguments], {**os.environ, **variables}
    with log.open("wb") as out:
        child = subprocess.Popen(command, cwd=project.root, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=out)
    try:
        yield child
    finally:
        child.kill()
        child.wait()


class _Reader:
    """Reads the child's report while it is written. A line of `null` says that pytest got to its end."""

    def __init__(self, lines: IO[bytes], found: OnResult) -> None:
        self._lines, self._found, self._rest = lines, found, b""
        self.results: list[Result] = []
        self.started: set[str] = set()
        self.running: set[str] = set()  # the tests that have started, and not ended
        self.has_ended = False

    def follow(self, child: subprocess.Popen[bytes]) -> None:
        try:
            while child.returncode is None:
                self._read()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(_POLL_SECONDS)
        finally:
            self._read()

    def _read(self) -> None:
        *whole, self._rest = (self._rest + self._lines.read()).split(b"\n")
        for told in (msgspec.json.decode(line, type=list[Result] | Turn | None) for line in whole):
            if isinstance(told, Turn):
                self.started.add(told.test)
                (self.running.discard if told.has_ended else self.running.add)(told.test)
                continue
            self.has_ended |= told is None
            for result in told or ():
                self.results.append(result)
                self._found(result)


def _is_cuda_error(result: Result) -> bool:
    """The text is torch's own, whose older releases raise a plain RuntimeError."""
    return "CUDA error" in (result.message or "")
