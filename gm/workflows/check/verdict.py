"""Select and compare: one result against the golden that its key chooses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gm.compare.differences import failures
from gm.compare.outputs import Outputs
from gm.fallback import Selection, baseline_of, select
from gm.key import Key, changes
from gm.result import Diagnosis, Difference, Result, Status
from gm.schema import Entry, Golden
from gm.store.store import Store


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
    differences: list[Difference] = field(default_factory=list)
    diagnosis: Diagnosis | None = None

    @property
    def has_limit(self) -> bool:
        return self.golden is not None and self.key.precision in self.golden.record.precisions

    @property
    def is_exact(self) -> bool:
        return self.selection is not None and self.selection.match == "exact"

    @property
    def passed(self) -> bool:
        return self.has_limit and not self.differences and not (self.diagnosis and self.diagnosis.cause)

    def result(self, *, exact: bool, context: dict[str, str]) -> Result:
        """`context` is this machine's. It is needed only if the check did not pass."""
        status, fields = self._status(exact)
        if self.diagnosis is not None:
            fields |= {"cause": self.diagnosis.cause, "where": self.diagnosis.where, "diagnosis": self.diagnosis}
        if self.selection is not None:
            entry = self.selection.entry
            fields |= {
                "match": self.selection.match,
                "golden": self.subject.store.show(entry),
                "golden_key": entry.key,
                "divergent": entry.meta.divergent,
                "environment": (*self.key.changes_since(entry.key), *changes(entry.meta.context, context)),
            }
        case, test, differences = self.subject.case, self.subject.test, tuple(self.differences)
        return Result(
            case=case,
            test=test,
            precision=self.key.precision,
            key=self.key,
            status=status,
            differences=differences,
            **fields,
        )

    def _status(self, exact: bool) -> tuple[Status, dict[str, Any]]:
        precision = self.key.precision
        if self.golden is None:
            coarse = self.subject.baseline is not None
            return "missing", {
                "message": "The only goldens are of a coarser precision." if coarse else "There is no golden."
            }
        if refused := self.golden.record.refused.get(precision):
            return "refused", {"message": refused.message, "cause": refused.word or None, "where": refused.where}
        if not self.has_limit:
            return "missing", {
                "message": f"The golden was recorded before {precision} was declared, and has no limit for it."
            }
        if self.passed and exact and not self.is_exact:
            return "fail", {"message": "It passes against a fallback, but a golden for this exact key was asked for."}
        return "pass" if self.passed else "fail", {}


def judge(subject: Subject, key: Key, outputs: Outputs) -> Verdict:
    selection = select(subject.entries, key)
    verdict = Verdict(subject, key, outputs, selection, subject.store.read(selection.entry) if selection else None)
    if verdict.golden is not None and verdict.has_limit:
        verdict.differences = failures(outputs, verdict.golden, key.precision)
    return verdict
