"""Checking every case that a request names, in this process. Candidates are left pending."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gm.activity import running
from gm.cases.declare import Case
from gm.cases.discover import discover
from gm.environment.detect import resolve_device
from gm.errors import UsageError
from gm.names import folder_name, matches, suggestion
from gm.result import Result
from gm.store.pending import Pending
from gm.store.store import Store
from gm.variant import EAGER
from gm.workflows.check.case import check_case
from gm.workflows.orphans.unreached import without_a_case
from gm.workflows.pytest_child.run import check_owned
from gm.workflows.request import OnResult, Progress, Request, Shard


@dataclass(frozen=True)
class Work:
    cases: list[Case]
    owners: dict[str, str]  # goldens that tests own, as case: test
    errors: list[Result]  # case files that do not import, pointers that cannot be read, goldens without a case

    @property
    def names(self) -> tuple[str, ...]:
        return (*(case.name for case in self.cases), *self.owners)

    def having(self, forms: Sequence[str]) -> Work:
        """A misspelt form would go unchecked in silence. Those of tests are known only once they run."""
        known = [EAGER, *dict.fromkeys(name for case in self.cases for name in case.forms)]
        for name in forms if not self.owners and not any(error.failed for error in self.errors) else ():
            if name not in known:
                raise UsageError(
                    f"None of these cases has the form {name!r}.{suggestion(name, known)} They have "
                    f"{', '.join(known)}. Declare it with @gm.case(forms=...)."
                )
        return self

    def groups(self) -> dict[str, Work]:
        """The pieces that shards share out, in one order everywhere: each case, and each test file."""
        groups = {case.name: Work([case], {}, []) for case in self.cases}
        for case, test in self.owners.items():
            groups.setdefault(test.partition("::")[0] + "::*", Work([], {}, [])).owners[case] = test
        return dict(sorted(groups.items()))

    def share(self, shard: Shard | None) -> Work:
        """Every shard reports the errors, as a file that does not import may hold cases of any of them."""
        if shard is None:
            return self
        groups = list(self.groups().values())
        if not (own := shard.of(groups)) and not any(error.failed or error.unchecked for error in self.errors):
            raise UsageError(f"Shard {shard.number}/{shard.total} is empty. Use no more shards than {len(groups)}.")
        owners = {case: test for group in own for case, test in group.owners.items()}
        return Work([case for group in own for case in group.cases], owners, self.errors)


def find_work(store: Store, patterns: Sequence[str]) -> Work:
    found = discover(store.project)
    errors = [text.result(name) for name, text in found.errors.items()]
    cases = [case for name, case in found.cases.items() if matches(name, patterns)]
    if patterns and all(pattern in found.cases for pattern in patterns):
        return Work(cases, {}, [])  # without reading the pointers of every other case
    stored, broken = store.scan()
    owners = {case: test for case, entries in stored.items() if (test := entries[0].meta.test)}
    reported = {folder_name(case.name) for case in cases}
    errors += [
        Result(case=folder, precision=None, status="error", message=str(error))
        for folder, error in broken.items()
        if folder not in reported and matches(folder, patterns)
    ]
    gone = without_a_case(store, {case: own for case, own in stored.items() if matches(case, patterns)}, found)
    errors += gone
    known = [*found.cases, *owners, *broken, *(result.case for result in gone)]
    for pattern in patterns if not found.errors else ():
        if not any(matches(name, [pattern]) for name in known):
            raise UsageError(
                f"No case matches {pattern!r}.{suggestion(pattern, known)} `gm status` lists the recorded ones."
            )
    if not known and not errors:
        raise UsageError(
            f"There are no cases in {store.project.root}. Write one in goldens/*.py with @gm.case (`gm init` makes an "
            "example), or record a test's goldens with `pytest --gm-regenerate`."
        )
    return Work(cases, {case: test for case, test in owners.items() if matches(case, patterns)}, errors)


def check_work(store: Store, work: Work, request: Request, progress: Progress, found: OnResult) -> list[Result]:
    device, pending = resolve_device(request.device), Pending(store.project.pending)
    store.expected_cases = [case.name for case in work.cases]
    results, steps = list(work.errors), len(work.cases) + bool(work.owners)
    for result in results:
        found(result)
    for done, case in enumerate(work.cases):
        progress(done, steps, case.name)
        with running(case.name):
            own = [each.save(pending, request.policy) for each in check_case(store, case, device, request)]
        for result in own:
            results.append(result)
            found(result)
    if work.owners:
        progress(len(work.cases), steps, f"{len(set(work.owners.values()))} tests")
        results += check_owned(store.project, request, work.owners, found)
    return results
