"""What is stored, read from the pointers alone: neither torch nor DVC is imported."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gm.errors import UsageError
from gm.fallback import Match, Rule, baseline_of, current, select, why_not
from gm.key import Key, Precision, version_order
from gm.names import matches, suggestion
from gm.requirement import Selector
from gm.result import Status
from gm.schema import Entry, Origin, Value
from gm.store.pending import Pending
from gm.store.store import Store
from gm.workflows.project.form_status import last_checked
from gm.workflows.project.lane_status import Coverage, LaneColumn
from gm.workflows.project.transfer import Problem, require_known, unshared


class Listed(Value, frozen=True, omit_defaults=False):
    golden: str
    key: Key
    baseline: bool
    divergent: bool
    stale: bool
    revision: str
    reason: str | None
    origin: Origin
    size: int


class CaseStatus(Value, frozen=True, omit_defaults=False):
    case: str
    test: str | None
    revision: str | None
    goldens: tuple[Listed, ...]
    lanes: dict[str, Coverage]
    forms: dict[str, Status]  # as this checkout last checked them


class Overview(Value, frozen=True, omit_defaults=False):
    cases: tuple[CaseStatus, ...]
    pending: int
    problems: tuple[Problem, ...]


class Shown(Value, frozen=True, omit_defaults=False):
    """Which golden a key chooses, and why each of the others is passed over."""

    case: str
    key: Key
    golden: str | None
    match: Match | None
    rule: Rule | None
    outputs: tuple[str, ...]
    context: dict[str, str]
    goldens: tuple[Listed, ...]
    passed_over: dict[str, str]


def overview(store: Store, patterns: Sequence[str] = (), *, check: bool = False) -> Overview:
    stored, broken = store.scan()
    require_known(patterns, [*stored, *broken])
    cases = {case: entries for case, entries in stored.items() if matches(case, patterns)}
    problems = [Problem(folder, str(error)) for folder, error in broken.items() if matches(folder, patterns)]
    problems += [
        Problem(
            case, "It has no baseline, so none of its goldens is used. Restore it from git, or run `gm regenerate`."
        )
        for case, entries in cases.items()
        if baseline_of(entries) is None
    ]
    if check:
        problems += unshared(store, [entry for entries in cases.values() for entry in entries])
    columns = {name: LaneColumn.of(store.project, name) for name in store.project.config.lanes}
    listed = tuple(_case_status(store, entries, columns) for entries in cases.values())
    return Overview(listed, Pending(store.project.pending).count(), tuple(problems))


def recorded_cases(store: Store, pattern: str) -> dict[str, list[Entry]]:
    if entries := store.entries(pattern):
        return {pattern: entries}
    stored = store.scan()[0]
    found = {case: entries for case, entries in stored.items() if matches(case, [pattern])}
    if not found:
        raise UsageError(
            f"No golden is recorded for {pattern!r}.{suggestion(pattern, stored)} `gm status` lists the cases."
        )
    return found


def show(store: Store, entries: Sequence[Entry], key: Key) -> Shown:
    selection = select(entries, key)
    chosen = selection.entry if selection else None
    return Shown(
        case=entries[0].meta.case,
        key=key,
        golden=store.show(chosen) if chosen else None,
        match=selection.match if selection else None,
        rule=selection.rule if selection else None,
        outputs=chosen.meta.outputs if chosen else (),
        context=chosen.meta.context if chosen else {},
        goldens=_case_status(store, entries, {}).goldens,
        passed_over={store.show(entry): why_not(entry, entries, key) for entry in entries if entry is not chosen},
    )


def stated_key(entries: Sequence[Entry], selector: Selector, precision: Precision, backend: str | None = None) -> Key:
    """The key that a selector stands for. What it leaves open is taken from the newest golden that it fits."""
    backend = "cuda" if selector.needs_gpu else backend or "cpu"
    keys = [entry.key for entry in current(entries) if entry.key.backend == backend]
    fitting = [key for key in keys if selector.matches(key)]
    if fitting:
        return max(
            fitting, key=lambda key: (key.precision == precision, *map(version_order, key.versions.values()))
        ).at(precision)
    arch = selector.sm or max((key.arch for key in keys), default="any")
    return Key(backend=backend, arch=arch, torch=selector.torch, runtime=selector.cuda, precision=precision)


def _case_status(store: Store, entries: Sequence[Entry], columns: Mapping[str, LaneColumn]) -> CaseStatus:
    baseline = baseline_of(entries)
    revision = baseline.meta.revision if baseline else None
    goldens = tuple(
        Listed(
            store.show(e),
            e.key,
            e.is_baseline,
            e.meta.divergent,
            e.meta.revision != revision,
            e.meta.revision,
            e.meta.reason,
            e.meta.origin,
            e.size,
        )
        for e in entries
    )
    lanes = {name: column.coverage(entries) for name, column in columns.items()}
    case = entries[0].meta.case
    return CaseStatus(case, entries[0].meta.test, revision, goldens, lanes, last_checked(store.project, case))
