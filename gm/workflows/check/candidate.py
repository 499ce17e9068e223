"""Candidates before they are written, and the rule for when a check makes one."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import msgspec

from gm.compare.differences import failures
from gm.compare.outputs import Outputs
from gm.errors import Refusal, StoreError
from gm.fallback import holder_of
from gm.key import Precision, is_coarser
from gm.result import Diagnosis, Difference, Result
from gm.schema import Golden, Origin, Proposal
from gm.store.pending import Pending
from gm.workflows.check.verdict import Subject, Verdict
from gm.workflows.request import Policy


@dataclass(frozen=True)
class Draft:
    golden: Golden
    proposal: Proposal


@dataclass
class Checked:
    """One result, with the candidates that belong to it."""

    result: Result
    drafts: list[Draft] = field(default_factory=list)

    def refuse(self, refusal: Refusal, policy: Policy) -> None:
        """A check that failed stays a failure, and says why it left no candidate."""
        self.drafts.clear()
        if self.result.status == "fail" and not policy.records:
            if self.result.cause != refusal.word:
                self.result = self.result.warned(f"No candidate was left. {refusal}")
        else:
            fields = {"cause": refusal.word or None, "where": refusal.where, "message": str(refusal), "diagnosis": None}
            self.result = msgspec.structs.replace(self.result, status="refused", **fields)

    def save(self, pending: Pending, policy: Policy) -> Result:
        """Write the candidates. Under verify, a failed write never changes the verdict."""
        result = self.result
        if result.status == "pass" and result.key and not self.drafts:
            pending.withdraw(result.case, result.key, exact=result.match == "exact")
        try:
            paths = tuple(str(pending.add(draft.golden, draft.proposal)) for draft in self.drafts)
        except StoreError as error:
            failed = msgspec.structs.replace(result, status="error", message=str(error))
            return failed if policy.records else result.warned(str(error))
        return msgspec.structs.replace(result, candidates=paths) if paths else result


def wants_candidate(verdict: Verdict, policy: Policy, origin: Origin, declared: Collection[Precision] = ()) -> bool:
    if not verdict.passed:
        return True
    if policy.mode != "regenerate":
        return policy.exact and not verdict.is_exact
    assert verdict.golden and verdict.selection
    is_imported = verdict.subject.baseline is not None and verdict.subject.baseline.meta.origin == "imported"
    rebases = policy.choice == "supersede" and (verdict.selection.entry.meta.divergent or is_imported)
    return rebases or not verdict.is_exact or is_outdated(verdict.golden, verdict.outputs, origin, declared)


def is_outdated(golden: Golden, outputs: Outputs, origin: Origin, declared: Collection[Precision]) -> bool:
    """Whether the case's options have changed since a golden that still passes was recorded."""
    record = golden.record
    tolerances = {output.path: output.tolerance for output in record.outputs}
    same_tolerance = all(tolerances.get(output.path) == output.tolerance for output in outputs)
    return record.origin != origin or not same_tolerance or not set(declared) <= set(record.precisions)


def disputes(outputs: Outputs, precision: Precision, golden: Golden) -> list[Difference] | None:
    """How a result disagrees with a golden, at the coarser of their precisions. None if there is no limit for that."""
    theirs = golden.record.key.precision
    coarser = theirs if is_coarser(theirs, precision) else precision
    if coarser not in golden.record.precisions:
        return None
    return failures(outputs, golden, coarser, check_dtypes=coarser == precision)


def propose(
    subject: Subject,
    golden: Golden,
    verdict: Verdict | None,
    opposes: Iterable[str],
    diagnosis: Diagnosis | None,
    **fields: object,
) -> Draft:
    """`verdict` is None for a companion, which was made as a baseline and never checked."""
    baseline, holder = subject.baseline, holder_of(subject.entries, golden.record.key)
    proposal = Proposal(
        case=subject.case,
        test=subject.test,
        commit=subject.store.head,
        edits=subject.store.edits,
        revision=baseline.meta.revision if baseline else None,
        against=verdict.selection.entry.stamp if verdict and verdict.selection else None,
        replaces=holder.meta.md5 if holder else None,
        companion=verdict is None,
        opposes=tuple(sorted(set(opposes))),
        cause=diagnosis.cause if diagnosis else None,
        where=diagnosis.where if diagnosis else None,
    )
    return Draft(golden, msgspec.structs.replace(proposal, **fields))


def opposed(subject: Subject, verdict: Verdict) -> tuple[list[str], Sequence[Difference]]:
    """The hashes of the goldens that a result disagrees with, and how it disagrees with the baseline."""
    selected = [verdict.selection.entry.meta.md5] if verdict.selection and verdict.differences else []
    baseline = subject.baseline
    if baseline is None or (verdict.selection and verdict.selection.entry == baseline):
        return selected, verdict.differences
    apart = disputes(verdict.outputs, verdict.key.precision, subject.store.read(baseline)) or []
    return selected + [baseline.meta.md5] * bool(apart), apart
