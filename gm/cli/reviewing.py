"""The review at a terminal: one case at a time, since a case's candidates stand or fall together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from gm.cli.asking import Asker, ask_about_origin, ask_letter
from gm.cli.changes import print_case
from gm.report.advice import after_accept
from gm.report.terminal import print_result, say
from gm.result import Result
from gm.store.pending import CandidateFile
from gm.store.store import Store
from gm.workflows.accept.apply import Names, accept
from gm.workflows.accept.branch import from_other_branches
from gm.workflows.accept.pending import discard
from gm.workflows.history.changes import CaseChanges, Changes
from gm.workflows.request import Decision

_QUESTION = "[a]ccept, [r]eject, [s]kip, [d]etails, [q]uit"


def decide(store: Store, found: Changes, by_case: Mapping[str, Sequence[CandidateFile]], names: Names) -> int:
    """Returns the exit code: 1 if a candidate was refused."""
    for problem in found.problems:
        print_result(problem)
    asker, counts, results = Asker(store, Decision(), names), Counter[str](), list[Result]()
    trusted: dict[str, bool] = {}  # the answer for each commit outside this branch
    for number, case in enumerate(found.cases, 1):
        answer = _ask(case, f"[{number}/{len(found.cases)}] ")
        if answer == "q":
            break
        if answer == "r":
            discard(store, by_case[case.case])
            counts["rejected"] += 1
        elif answer == "a":
            refused = {name for problem in found.problems for name in problem.candidates}
            for origin, strangers in from_other_branches(store, [by_case[case.case]]).items():
                if origin not in trusted:
                    trusted[origin] = ask_about_origin(origin, strangers)
                refused |= set() if trusted[origin] else {candidate.name for candidate in strangers}
            paths = [candidate.path for candidate in by_case[case.case] if candidate.name not in refused]
            own = asker.settle(accept(store, paths, Decision(), names=names))
            for result in own:
                print_result(result)
            counts["accepted"] += bool(own) and all(result.status in ("written", "unchanged") for result in own)
            results += own
    left = len(found.cases) - counts.total()
    say(f"\n{counts['accepted']} accepted, {counts['rejected']} rejected, {left} left", style="bold")
    if any(result.status == "written" for result in results):
        say(f"next: {after_accept(in_git=bool(store.require_dvc().git_store))}")
    return int(bool(found.problems) or any(result.status in ("refused", "error") for result in results))


def _ask(case: CaseChanges, prefix: str) -> str:
    say()
    print_case(case, prefix=prefix)
    while (answer := ask_letter(_QUESTION, "arsdq", "s")) == "d":
        print_case(case, full=True, prefix=prefix)
    return answer
