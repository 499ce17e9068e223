"""Comparing one result against the golden that its key chooses."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gm.choice import Choice, can_diverge, supersedes_by_default
from gm.compare.differences import failures
from gm.compare.expectation import Expectation
from gm.compare.outputs import Outputs
from gm.environment.detect import CPU, detect_context
from gm.fallback import Selection, baseline_of, select
from gm.key import Key, changes
from gm.outcome import decide
from gm.remedies import tie
from gm.result import Diagnosis, Difference, Result, Status
from gm.schema import Entry, Golden, Origin
from gm.store.store import Store

if TYPE_CHECKING:
    from gm.judge.verdict import DeepVerdict


@dataclass(frozen=True)
class Subject:
    """What is being checked: a case, and the test that owns it if one does."""

    store: Store
    case: str
    test: str | None
    entries: Sequence[Entry]

    @classmethod
    def of(cls, store: Store, case: str, test: str | None = None) -> Subject:
        return cls(store, case, test, store.entries(case))

    @property
    def baseline(self) -> Entry | None:
        return baseline_of(self.entries)

    @functools.cached_property
    def baseline_golden(self) -> Golden | None:
        return self.store.read(self.baseline) if self.baseline else None

    def golden_for(self, key: Key) -> Golden | None:
        """The golden that a key selects, if it holds a limit for the key's precision."""
        selection = select(self.entries, key)
        golden = self.store.read(selection.entry) if selection else None
        return golden if golden and key.precision in golden.record.precisions else None


@dataclass
class Verdict:
    subject: Subject
    key: Key
    outputs: Outputs
    selection: Selection | None
    golden: Golden | None
    differences: list[Difference] = field(default_factory=list)  # of the output check
    deep: DeepVerdict | None = None
    diagnosis: Diagnosis | None = None
    origin: Origin = "run"  # of the golden that it would become

    @property
    def has_limit(self) -> bool:
        return self.golden is not None and self.key.precision in self.golden.record.precisions

    @property
    def is_exact(self) -> bool:
        return self.selection is not None and self.selection.match == "exact"

    @functools.cached_property
    def expectation(self) -> Expectation | None:
        """A golden that is not divergent shares the baseline's reference."""
        if self.golden is None or self.selection is None or not self.has_limit:
            return None
        entry = self.selection.entry
        is_apart = entry.is_baseline or entry.meta.divergent or self.origin == "values"
        if is_apart or self.subject.baseline is None:
            return Expectation(self.golden, self.key.precision, None, is_from_another_cpu(entry, self.key))
        on_another_cpu = is_from_another_cpu(self.subject.baseline, self.key)
        return Expectation(self.golden, self.key.precision, self.subject.baseline_golden, on_another_cpu)

    @property
    def disagrees(self) -> bool:
        return disagrees(self.differences, self.deep)

    @property
    def is_inconclusive(self) -> bool:
        return self.deep is not None and decide(self.deep.outcomes(self.differences)) == "inconclusive"

    @property
    def passed(self) -> bool:
        return self.has_limit and not self.disagrees and not (self.diagnosis and self.diagnosis.cause)

    def result(self, *, exact: bool, context: dict[str, str]) -> Result:
        """`context` is this machine's. It is needed only if the check did not pass."""
        status, message = self._status(exact)
        refused = self.golden.record.refused.get(self.key.precision) if self.golden else None
        diagnosis, entry = self.diagnosis, self.selection.entry if self.selection else None
        return Result(
            case=self.subject.case,
            test=self.subject.test,
            precision=self.key.precision,
            key=self.key,
            status=status,
            message=message,
            differences=tuple(shown(self.differences, self.deep)),
            checks=("output", *(self.deep.checks if self.deep else ())) if self.has_limit else (),
            operator=diagnosis.operator if diagnosis else None,
            warnings=(tie(self.deep.tie),) if self.deep and self.deep.tie and self.passed else (),
            diagnosis=diagnosis,
            step=diagnosis.step if diagnosis else None,
            phase=diagnosis.phase if diagnosis else None,
            cause=diagnosis.cause if diagnosis else refused.word or None if refused else None,
            where=diagnosis.where if diagnosis else refused.where if refused else None,
            open_choice=self._open_choice,
            default_choice=self._default_choice,
            renamed_from=self._renamed_from,
            match=self.selection.match if self.selection else None,
            golden=self.subject.store.show(entry) if entry else None,
            golden_key=entry.key if entry else None,
            divergent=entry is not None and entry.meta.divergent,
            environment=(*self.key.changes_since(entry.key), *changes(entry.meta.context, context)) if entry else (),
        )

    @functools.cached_property
    def _renamed_from(self) -> str | None:
        if self.subject.entries or not self.outputs.by_path:
            return None

        from gm.workflows.orphans.renamed import former_name  # a case that has goldens does without it

        return former_name(self.subject.store, self.subject.case, self.key, self.outputs)

    @property
    def _open_choice(self) -> Choice | None:
        baseline = self.subject.baseline
        return "supersede" if self.disagrees and baseline and not can_diverge(self.key, baseline) else None

    @property
    def _default_choice(self) -> Choice | None:
        baseline, cause = self.subject.baseline, self.diagnosis.cause if self.diagnosis else None
        if not self.disagrees or baseline is None or self.selection is None:
            return None
        is_default = supersedes_by_default(self.key, self.origin, cause, baseline, self.selection.entry)
        return "supersede" if is_default else None

    def _status(self, exact: bool) -> tuple[Status, str | None]:
        precision = self.key.precision
        if self.golden is None:
            is_coarse = self.subject.baseline is not None
            return "missing", "The only goldens are of a coarser precision." if is_coarse else "There is no golden."
        if refused := self.golden.record.refused.get(precision):
            return "refused", refused.message
        if not self.has_limit:
            return "missing", f"The golden was recorded before {precision} was declared, and has no limit for it."
        if self.passed and exact and not self.is_exact:
            return "fail", "It agrees with another environment's golden, but --exact asks for one from here."
        return "pass" if self.passed else "fail", None


def is_from_another_cpu(entry: Entry, key: Key) -> bool:
    here, then = detect_context(CPU), entry.meta.context
    return entry.key.torch != key.torch or any(then.get(name) != here.get(name) for name in ("cpu", "vectors"))


def disagrees(differences: Sequence[Difference], deep: DeepVerdict | None) -> bool:
    """Whether any check that was due has failed, or could not run."""
    return decide(deep.outcomes(differences) if deep else {"output": "failed" if differences else "passed"}) != "pass"


def shown(differences: Sequence[Difference], deep: DeepVerdict | None) -> Sequence[Difference]:
    """The differences that a failure lists. A fault of the forward pass shows in the result before any gradient."""
    if not disagrees(differences, deep):
        return ()
    found = deep.shown(differences) if deep else differences
    return sorted(
        found, key=lambda each: each.site.step is None and each.site.role == "gradient" and each.kind != "structure"
    )


def compare(subject: Subject, key: Key, selection: Selection | None, outputs: Outputs) -> Verdict:
    """Compare outputs with the selected golden, under its limit for the key's precision."""
    verdict = Verdict(subject, key, outputs, selection, subject.store.read(selection.entry) if selection else None)
    if verdict.golden is not None and verdict.has_limit:
        verdict.differences = failures(outputs, verdict.golden, key.precision)
    return verdict
