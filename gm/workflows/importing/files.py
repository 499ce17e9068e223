"""Which files an import takes, and the case that each is for."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from gm.config import Project
from gm.errors import UsageError
from gm.names import matches
from gm.workflows.pytest_child.run import run_pytest

NAME = "{case}"
_SUFFIXES = r"\.(?:pt|pth|pkl|bin|npy|npz|safetensors)"
_PUNCTUATION = re.compile(r"\W")
_LINES_SHOWN = 15  # of pytest's output: enough for the error that stopped it
_LIST_ALL = (
    "--collect-only",
    "--verbosity=-1",
    "--color=no",
    "--rootdir=.",
    "-m",
    "",
    "-k",
    "",
)  # whatever addopts says


def sources(case: str, path: Path, pattern: str | None) -> dict[str, Path]:
    """For a folder, `case` is a glob over the names that the pattern finds, or a template for them."""
    if not path.exists():
        raise UsageError(f"{path} does not exist. Give a file of expected outputs, or a folder of them.")
    if not path.is_dir():
        if pattern is not None:
            raise UsageError(f"--pattern is for a folder, and {path} is a file. Leave it out.")
        if not case.strip() or NAME in case or ("*" in case and "::" not in case):
            raise UsageError(f"One file is for one case. Give its name, not {case!r}.")
        return {case: path}
    found: dict[str, Path] = {}
    for name, file in _named_files(path, pattern):
        full = case.replace(NAME, name) if NAME in case else name
        if (NAME in case or matches(name, [case])) and found.setdefault(full, file) != file:
            raise UsageError(f"{found[full]} and {file} are both for {full}. Choose one with --pattern.")
    if not found:
        raise UsageError(
            f"No file in {path} is named {pattern or NAME + '.pt, .npy or the like'} for a case {case!r}. "
            f"Say how they are named, as in --pattern 'test_{NAME}_expect.pkl'."
        )
    return found


def collected_tests(project: Project, cases: Collection[str]) -> list[str]:
    """The ids of the tests in the files that the cases name. Only pytest knows where an id ends and a name begins."""
    files = sorted({case.partition("::")[0] for case in cases})
    for file in files:
        if not (project.root / file).is_file():
            raise UsageError(f"There is no test file {file}. A test's id starts with its path from {project.root}.")
    done = run_pytest(project, [*_LIST_ALL, *(f"./{file}" for file in files)], {})
    lines = done.stdout.strip().splitlines()
    if done.returncode != 0:
        raise UsageError("\n".join([f"pytest found no tests to run in {', '.join(files)}:", *lines[-_LINES_SHOWN:]]))
    return [line for line in lines if line.partition("::")[0] in files]


def respelled(case: str, tests: Collection[str]) -> str:
    """A file's name seldom holds a test's punctuation: pytest-regressions writes `test_f[a-1]` as `test_f_a_1_`."""
    flat = _PUNCTUATION.sub("_", case)
    alike = [test for test in tests if _PUNCTUATION.sub("_", test) == flat]
    return alike[0] if len(alike) == 1 else case


def _named_files(folder: Path, pattern: str | None) -> list[tuple[str, Path]]:
    if pattern is not None and pattern.count(NAME) != 1:
        raise UsageError(f"--pattern needs {NAME} once, where the name of the case is: 'test_{NAME}_expect.pkl'.")
    before, _, after = (pattern or NAME).partition(NAME)
    shape = re.compile(f"{re.escape(before)}([^/]+){re.escape(after) if pattern else _SUFFIXES}")
    files = sorted(file for file in folder.glob("*/" * (before + after).count("/") + "*") if file.is_file())
    return [(found[1], file) for file in files if (found := shape.fullmatch(file.relative_to(folder).as_posix()))]
