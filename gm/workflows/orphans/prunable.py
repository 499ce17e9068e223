"""Goldens that nothing checks any more. Whatever this machine cannot see whole is left unjudged, with a note.

Left so are every case if a case file fails to import or the checkout is sparse, a test that is skipped, deselected,
failing or not collected, and a parameter or a check whose goldens come from hardware that is not here.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from gm.cases.declare import Case
from gm.cases.discover import discover
from gm.config import Config, Project
from gm.environment.detect import detect_key, resolve_device
from gm.schema import Entry
from gm.store.git import git
from gm.workflows.orphans.conditional import Conditional
from gm.workflows.orphans.narrowed import is_dropped, why_dropped
from gm.workflows.orphans.source import is_written, looked_up
from gm.workflows.pytest_child.collect import collect_tests
from gm.workflows.pytest_child.run import run_tests
from gm.workflows.request import Policy, Request

Stored = Mapping[str, list[Entry]]


@dataclass
class Orphans:
    goldens: list[tuple[Entry, str]] = field(default_factory=list)  # each with the reason
    notes: list[str] = field(default_factory=list)
    cases: list[Case] = field(default_factory=list)  # those that are declared, and have goldens

    def add_case(self, entries: list[Entry], why: str) -> None:
        self.goldens += [(entry, why) for entry in entries]


def find_orphans(project: Project, stored: Stored) -> Orphans:
    found = Orphans()
    listed = (git(project.root, "ls-files", "-t", "--", "*.py") or b"").splitlines()
    if any(line.startswith(b"S ") for line in listed):
        found.notes.append("No golden was judged orphaned, because this is a sparse checkout.")
        return found
    in_use = looked_up(project)
    _among_cases(project, {case: own for case, own in stored.items() if not own[0].meta.test}, in_use, found)
    _among_tests(project, {case: own for case, own in stored.items() if own[0].meta.test and case not in in_use}, found)
    return found


def _among_cases(project: Project, stored: Stored, in_use: set[str], found: Orphans) -> None:
    if not stored:
        return
    if project.config.cases != Config().cases and not project.case_files():
        found.notes.append("No case was judged gone, because `cases` in [tool.gm] matches no file.")
        return
    declared = discover(project)
    if declared.errors:
        found.notes.append(
            f"No case was judged gone, because {', '.join(declared.errors)} did not load. `gm verify` shows why."
        )
    conditional = None if declared.errors else Conditional(project, declared)
    for name, entries in stored.items():
        if case := declared.cases.get(name):
            dropped = (entry for entry in entries if is_dropped(entry, case))
            found.goldens += [(e, why_dropped(case, e.key.backend, e.key.precision)) for e in dropped]
            found.cases.append(case)
        elif name in in_use:
            continue
        elif any(entry.meta.origin == "imported" for entry in entries):
            found.notes.append(
                f"{name} has no case, and is kept because it was imported. To drop it, delete its folder."
            )
        elif conditional is None:
            continue
        elif conditional.has(name):
            found.notes.append(
                f"{name} is kept, because a case file still has it, under a condition that is false here."
            )
        else:
            found.add_case(entries, "no case has this name")


def _among_tests(project: Project, stored: Stored, found: Orphans) -> None:
    tests = {case: entries[0].meta.test or "" for case, entries in stored.items()}
    files = {case: (project.root / test.partition("::")[0]).resolve() for case, test in tests.items()}
    listed = collect_tests(project, sorted({file for file in files.values() if file.is_file()}))
    functions = {_function(test) for test in listed.collected}
    backends, runnable, unjudged = {"cpu", detect_key(resolve_device(None), "fp32").backend}, {}, 0
    for case, entries in stored.items():
        test = f"{files[case]}::{tests[case].partition('::')[2]}"
        if not files[case].is_file():
            found.add_case(entries, "its test file is gone")
        elif str(files[case]) not in listed.complete_files:
            unjudged += 1
        elif _function(test) not in functions and not is_written(project.root, tests[case]):
            found.add_case(entries, "its test is gone")
        elif any(entry.key.backend not in backends for entry in entries):
            unjudged += 1  # a parameter or a check may exist only on the hardware that recorded it
        elif test in listed.selected:
            runnable[case] = tests[case]
        elif test not in listed.collected and _function(test) in functions:
            found.add_case(entries, "its test no longer has these parameters")
        else:
            unjudged += 1
    for case, is_made in _checks_made(project, runnable).items():
        if is_made is False:
            found.add_case(stored[case], "its test passes, and no longer makes this check")
        unjudged += is_made is None
    if unjudged:
        found.notes.append(
            f"Cases that are kept because their tests skip, fail or need other hardware here: {unjudged}."
        )


def _checks_made(project: Project, owners: Mapping[str, str]) -> dict[str, bool | None]:
    """Whether each check was made. None where its test did not run to the end."""
    if not owners:
        return {}
    run = run_tests(project, Request(Policy(diagnose=False, leaves_candidates=False)), owners, use_pending=False)
    stopped = {result.test for result in run.reported if result.failed}
    made = {result.case for result in run.reported if result.key}
    gone = {case for case in run.not_made if owners[case] not in stopped}
    return {case: True if case in made else False if case in gone else None for case in owners}


def _function(test: str) -> str:
    file, _, name = test.partition("::")
    return f"{file}::{name.partition('[')[0]}"
