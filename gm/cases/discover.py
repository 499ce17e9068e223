"""Loading a project's case files. One that fails to import costs only its own cases."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
import types
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from gm.activity import running
from gm.cases import streams
from gm.cases.declare import CASES_ATTRIBUTE, Case, collecting
from gm.cases.sketching import with_sketching
from gm.cases.tracked import pull_hint
from gm.config import Project
from gm.errors import GmError, UsageError
from gm.names import folder_name
from gm.result import ErrorText

_PACKAGE = str(Path(__file__).parent.parent)
_HINT = "__gm_hint__"  # set on an error while its relative paths can still be read


@dataclass
class Discovery:
    cases: dict[str, Case] = field(default_factory=dict)
    errors: dict[str, ErrorText] = field(default_factory=dict)  # by file, or by a name that two cases share


_last: dict[Hashable, Discovery] = {}  # by the case files, with their times


def discovered(project: Project) -> Discovery:
    """For the middle of a run. Loading a file again would register its operators again, under cases that use them."""
    return _last.get(_files_of(project)) or discover(project)


def discover(project: Project) -> Discovery:
    _last.clear()
    found = _last[_files_of(project)] = Discovery()
    for path in project.case_files():
        try:
            cases = load_cases(project, path)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a user's file may call sys.exit or pytest.skip
            found.errors[project.show(path)] = user_traceback(error)
            continue
        for case in cases:
            _add(found, case, project)
    return found


def _files_of(project: Project) -> Hashable:
    return project.root, *((path, path.is_file() and path.stat().st_mtime_ns) for path in project.case_files())


def case_at(root: Path, name: str) -> Case:
    """A project's case by its name, for another process that has to build it too."""
    found = discover(Project.at(root))
    if name not in found.cases:
        errors = (each.message for each in found.errors.values())
        raise UsageError("\n".join([f"This process does not find the case {name} in {root}.", *errors]))
    return found.cases[name]


def load_cases(project: Project, path: Path) -> list[Case]:
    """The file is compiled afresh: cached bytecode misses an edit that keeps its size within the same second."""
    _make_importable(project.root, path.parent)
    module = types.ModuleType("gm_cases_" + folder_name(project.show(path)).replace("-", "_").replace(".", "_"))
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    streams.restart(path.name)
    collecting.append([])
    try:
        with running(project.show(path)), working_in(project.root):
            exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    finally:
        declared = collecting.pop()
    functions = [value for value in vars(module).values() if isinstance(value, types.FunctionType)]
    imported = [case for function in functions for case in getattr(function, CASES_ATTRIBUTE, ())]
    return [
        replace(case, root=project.root, options=with_sketching(case.options, project, case.name))
        for case in {id(case): case for case in (*declared, *imported)}.values()
    ]


@contextlib.contextmanager
def working_in(root: Path | None) -> Iterator[None]:
    """Run a case's code in its project's root, so that its relative paths mean the same wherever gm was started."""
    before = Path.cwd()
    os.chdir(root or before)
    try:
        yield
    except Exception as error:
        with contextlib.suppress(AttributeError):  # a frozen exception takes no hint
            setattr(error, _HINT, getattr(error, _HINT, None) or pull_hint(error))
        raise
    finally:
        os.chdir(before)


def user_traceback(error: BaseException) -> ErrorText:
    """The traceback without gm's own frames, unless they are all that there is."""
    report = traceback.TracebackException.from_exception(error)
    theirs = [frame for frame in report.stack if not frame.filename.startswith((_PACKAGE, contextlib.__file__))]
    if isinstance(error, GmError):
        return ErrorText(str(error) + (f"\n  at {theirs[-1].filename}:{theirs[-1].lineno}" if theirs else ""))
    if theirs or isinstance(error, SyntaxError):
        report.stack = traceback.StackSummary.from_list(theirs)
    hint = getattr(error, _HINT, None) or pull_hint(error)
    raised = next(line for line in report.format_exception_only() if not line.startswith(" "))  # as source lines do
    return ErrorText("\n".join(filter(None, ["".join(report.format()).rstrip(), hint])), hint or raised.strip())


def _add(found: Discovery, case: Case, project: Project) -> None:
    first = found.cases.setdefault(case.name, case)
    if first.build is not case.build and not _is_reimport(first, case):
        places = " and ".join(f"{project.show(Path(file))}:{line}" for file, line in (first.place, case.place))
        found.errors[case.name] = ErrorText(f"Two cases are named {case.name!r}, at {places}. Give one another `name`.")
    if case.name in found.errors:
        del found.cases[case.name]


def _is_reimport(first: Case, second: Case) -> bool:
    """A case file that another imports runs twice, and declares each of its cases twice."""
    is_one_file = first.origin.get("__file__") == second.origin.get("__file__")
    return is_one_file and first.origin is not second.origin and first.place == second.place


def _make_importable(root: Path, folder: Path) -> None:
    """The case file's folder comes last, so that goldens/torchvision.py does not hide torchvision."""
    for first in (root / "src", root):
        if first.is_dir() and str(first) not in sys.path:
            sys.path.insert(0, str(first))
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
