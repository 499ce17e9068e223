"""Goldens that tests own, checked by running those tests in a subprocess."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import msgspec

from gm.config import Project
from gm.result import Result
from gm.schema import Value
from gm.workflows import ERRAND_VARIABLE
from gm.workflows.request import Request

_LINES_SHOWN = 30
_PLUMBING = re.compile(
    r'Extension modules:|  File "(.*[/\\](_pytest|pytest|pluggy)[/\\]|<frozen )'
)  # of a crash's dump
NOT_MADE = "its test no longer makes this check; `gm prune` removes the golden"
_PYTEST = "pytest"  # stands for the case in the error of a run that did not finish


class Errand(Value, frozen=True):
    """What the plugin does for the command line: it checks, leaves candidates and reports, and accepts nothing."""

    request: Request
    owners: dict[str, str]  # case: test
    report: str  # the file for the results


def check_owned(project: Project, request: Request, owners: Mapping[str, str]) -> list[Result]:
    """A golden whose test is gone checks nothing, and is reported as `unsupported`."""
    files = sorted({file for test in owners.values() if (project.root / (file := test.partition("::")[0])).is_file()})
    results = _run_pytest(project, request, owners, files) if files else []
    seen = {result.case for result in results}
    if any(result.status == "error" and result.case not in owners for result in results):
        return results
    unseen = (
        Result(case=case, test=owners[case], precision=None, status="unsupported", message=NOT_MADE) for case in owners
    )
    return [*results, *(result for result in unseen if result.case not in seen)]


def check_owned_apart(project: Project, request: Request, owners: Mapping[str, str]) -> list[Result]:
    """If one test takes pytest or the CUDA context down, each test that it cost gets a process of its own."""
    results = check_owned(project, request, owners)
    errors = [result for result in results if result.status == "error"]
    if not any(error.case == _PYTEST or "CUDA error" in (error.message or "") for error in errors):
        return results
    finished = {result.test for result in results} - {error.test for error in errors}
    results = [result for result in results if result.test and result.test in finished]
    for test in dict.fromkeys(test for test in owners.values() if test not in finished):
        own = {case: owner for case, owner in owners.items() if owner == test}
        for result in check_owned(project, request, own):
            blamed = [msgspec.structs.replace(result, case=case, test=test) for case in own]
            results += blamed if result.case == _PYTEST else [result]
    return results


def _run_pytest(project: Project, request: Request, owners: Mapping[str, str], files: list[str]) -> list[Result]:
    with tempfile.TemporaryDirectory(prefix="gm-") as folder:
        report, errand = Path(folder) / "results.json", Path(folder) / "errand.json"
        errand.write_bytes(msgspec.json.encode(Errand(request, dict(owners), str(report))))
        plugin = ["-p", "gm"] if os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD") else []
        device = {"GM_DEVICE": request.device} if request.device else {}
        done = subprocess.run(
            [
                sys.executable,
                "-m",
                "pytest",
                "-q",
                "--maxfail=0",
                "--continue-on-collection-errors",
                *plugin,
                *(f"./{file}" for file in files),
            ],
            cwd=project.root,
            env={**os.environ, **device, ERRAND_VARIABLE: str(errand)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        finished = report.exists() and done.returncode in (0, 1, 5)
        results = msgspec.json.decode(report.read_bytes(), type=list[Result]) if report.exists() else []
    if finished:
        return results
    lines = [line for line in done.stdout.strip().splitlines() if not _PLUMBING.match(line)]
    stopped = f"pytest stopped with exit code {done.returncode} before it had finished the tests that own goldens:"
    message = "\n".join([stopped, *lines[-_LINES_SHOWN:]])
    return [*results, Result(case=_PYTEST, precision=None, status="error", message=message)]
