"""Candidates before they are written, and the rule for when a check makes one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec

from gm.compare.differences import failures
from gm.compare.expectation import Expectation
from gm.compare.outputs import Outputs
from gm.compare.recorded import as_recorded
from gm.errors import Refusal, StoreError
from gm.fallback import holder_of
from gm.key import Key, Precision, is_coarser
from gm.result import Diagnosis, Difference, Result
from gm.schema import Golden, Origin, Provenance
from gm.store.pending import Candidate, Pending
from gm.variant import Variant
from gm.workflows.check.verdict import Subject, Verdict, disagrees, is_from_another_cpu
from gm.workflows.request import Policy

if TYPE_CHECKING:
    from gm.judge.verdict import DeepVerdict

    Deeply = Callable[[Expectation, Sequence[Difference]], DeepVerdict | None]  # runs the deep checks


@dataclass(frozen=True)
class Checked:
    """One result, with the candidates that belong to it."""

    result: Result
    candidates: Sequence[Candidate] = ()

    @classmethod
    def raised(cls, case: str, variant: Variant, error: BaseException) -> Checked:
        from gm.cases.discover import user_traceback  # a values-only check does without this package

        return cls(user_traceback(error).result(case, variant.precision))

    @classmethod
    def refused(cls, result: Result, refusal: Refusal, policy: Policy) -> Checked:
        """A result that cannot be recorded. A check that failed stays a failure, and says why it left no candidate."""
        if result.status == "fail" and not policy.records:
            is_said = refusal.word is not None and result.cause == refusal.word
            unrecordable = msgspec.structs.replace(result, recordable=False)
            return cls(result if is_said else unrecordable.warned(f"No candidate was left. {refusal}"))
        return cls(
            msgspec.structs.replace(
                result, status="refused", cause=refusal.word, where=refusal.where, message=str(refusal), diagnosis=None
            )
        )

    def save(self, pending: Pending, policy: Policy) -> Result:
        """Write the candidates. Under verify, a failed write never changes the verdict."""
        result = self.result
        if result.status == "pass" and result.key and not self.candidates and result.form is None:
            pending.withdraw(result.case, result.key, exact=result.match == "exact")
        try:
            paths = tuple(str(pending.add(candidate.golden, candidate.provenance)) for candidate in self.candidates)
        except StoreError as error:
            failed = msgspec.structs.replace(result, status="error", message=str(error))
            return failed if policy.records else result.warned(str(error))
        return msgspec.structs.replace(result, candidates=paths) if paths else result


def wants_candidate(verdict: Verdict, policy: Policy, declared: Collection[Precision] = ()) -> bool:
    if not verdict.passed:
        return True
    if policy.mode != "regenerate":
        return policy.exact and not verdict.is_exact
    assert verdict.golden and verdict.selection
    is_imported = verdict.subject.baseline is not None and verdict.subject.baseline.meta.origin == "imported"
    rebases = policy.choice == "supersede" and (verdict.selection.entry.meta.divergent or is_imported)
    return rebases or not verdict.is_exact or is_outdated(verdict.golden, verdict.outputs, verdict.origin, declared)


def is_outdated(golden: Golden, outputs: Outputs, origin: Origin, declared: Collection[Precision]) -> bool:
    """Whether a golden that still passes lacks something: an option that the case has now, or the deep checks."""
    record = golden.record
    tolerances = {output.path: output.tolerance for output in record.outputs}
    same_tolerance = all(tolerances.get(output.path) == output.tolerance for output in outputs)
    lacks_reference = origin == "run" and (bool(record.lacks) or (outputs.is_run and not record.steps))
    return (
        record.origin != origin or lacks_reference or not same_tolerance or not set(declared) <= set(record.precisions)
    )


def disputes(
    outputs: Outputs, precision: Precision, golden: Golden, own: Golden | None = None
) -> list[Difference] | None:
    """How a result disagrees with a golden, at the coarser of their precisions. None if there is no limit for that.

    `own` is the golden that was made of the result. If both have a reference, those must agree too, and where they do,
    a decision that tipped in either run or the drift of a run of steps, excuses the values.
    """
    theirs = golden.record.key.precision
    coarser = theirs if is_coarser(theirs, precision) else precision
    if coarser not in golden.record.precisions:
        return None
    found = failures(outputs, golden, coarser, check_dtypes=coarser == precision)
    if own is None or own.reference is None or golden.reference is None:
        return found

    from gm.judge.stored import stored_verdict  # values alone do without this package

    deep = stored_verdict(own, golden, outputs, coarser, found)
    return (found or deep.differences) if disagrees(found, deep) else []


def provenance_of(
    subject: Subject,
    key: Key,
    verdict: Verdict | None,
    disagreement: Disagreement,
    context: dict[str, str],
    *,
    can_be_baseline: bool,
    diagnosis: Diagnosis | None = None,
    declared: bool = False,
) -> Provenance:
    """`verdict` is None for a baseline-only candidate, which was never checked."""
    baseline, holder = subject.baseline, holder_of(subject.entries, key)
    return Provenance(
        case=subject.case,
        test=subject.test,
        commit=subject.store.head,
        edits=subject.store.edits,
        revision=baseline.meta.revision if baseline else None,
        against=verdict.selection.entry.stamp if verdict and verdict.selection else None,
        replaces=holder.meta.md5 if holder else None,
        can_be_baseline=can_be_baseline,
        baseline_only=verdict is None,
        opposes=tuple(sorted(set(disagreement.hashes))),
        tied=tuple(sorted(set(disagreement.tied))),
        cause=diagnosis.cause if diagnosis else None,
        where=diagnosis.where if diagnosis else None,
        step=diagnosis.step if diagnosis else None,
        phase=diagnosis.phase if diagnosis else None,
        declared=declared,
        context=context,
    )


@dataclass(frozen=True)
class Disagreement:
    """The goldens that a result disagrees with."""

    hashes: tuple[str, ...]
    baseline: Golden | None
    differences: Sequence[Difference] = ()  # of the output check, from that baseline
    deep: DeepVerdict | None = None
    tied: tuple[str, ...] = ()  # the goldens that it agrees with only by an experiment

    @property
    def is_apart(self) -> bool:
        return disagrees(self.differences, self.deep)

    def joined(self, other: Disagreement) -> Disagreement:
        return dataclasses.replace(self, hashes=(*self.hashes, *other.hashes), tied=(*self.tied, *other.tied))


def disagreement_with(verdict: Verdict, deeply: Deeply | None = None) -> Disagreement:
    """Compare a result with the stored baseline too, so that small drifts cannot add up unseen."""
    selection, entry, baseline = verdict.selection, verdict.subject.baseline, verdict.subject.baseline_golden
    md5, is_moved = selection.entry.meta.md5 if selection else "", _is_rearranged(verdict.outputs, verdict.golden)
    selected = _disagreement(md5, baseline, verdict.differences, verdict.deep, is_moved)
    if entry is None or baseline is None or (selection and selection.entry == entry):
        return selected
    return disagreement_with_baseline(verdict, baseline, entry.meta.md5, deeply).joined(selected)


def disagreement_with_baseline(verdict: Verdict, baseline: Golden, md5: str, deeply: Deeply | None) -> Disagreement:
    """A result that passes against a golden which agrees with the baseline keeps that golden's limits for modules."""
    precision, own = verdict.key.precision, verdict.expectation
    differences, deep = disputes(verdict.outputs, precision, baseline) or [], None
    if deeply and precision in baseline.record.precisions:
        is_known = own is not None and verdict.passed and own.baseline is not None
        entry = verdict.subject.baseline
        on_another_cpu = entry is not None and entry.meta.md5 == md5 and is_from_another_cpu(entry, verdict.key)
        expected = Expectation(baseline, precision, own.golden if own and is_known else None, on_another_cpu)
        deep = deeply(expected, differences)
    return _disagreement(md5, baseline, differences, deep, _is_rearranged(verdict.outputs, baseline))


def _is_rearranged(outputs: Outputs, golden: Golden | None) -> bool:
    """Whether gradients are compared in another layout than their own, which takes the weights to show."""
    if golden is None or not golden.record.has("gradient"):
        return False
    return any(
        output is not outputs.by_path.get(output.path) for output in as_recorded(outputs, golden) if output.weight
    )


def _disagreement(
    md5: str, baseline: Golden | None, differences: Sequence[Difference], deep: DeepVerdict | None, is_rearranged: bool
) -> Disagreement:
    if disagrees(differences, deep):
        return Disagreement((md5,), baseline, differences, deep)
    is_by_experiment = is_rearranged or (deep and (deep.excuses or deep.rewritten or deep.slack > 1))
    return Disagreement((), baseline, differences, deep, (md5,) if is_by_experiment else ())
