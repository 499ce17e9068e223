"""Making a model's candidates: those that were asked for, and a baseline wherever one may be needed."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import msgspec

from gm.compare.expectation import Expectation
from gm.diagnosis.accuracy import finding_of
from gm.diagnosis.investigation import Explanation
from gm.environment.detect import detect_context
from gm.errors import Refusal
from gm.judge.faults import AnyFault, Fault, OperatorFault
from gm.judge.kernels.whole import fault_in_the_whole
from gm.judge.verdict import (
    DeepVerdict,
    by_the_compiled_code,
    by_the_kernels,
    by_the_regions,
    has_other_kernels,
    unaccepted,
)
from gm.measure.refusals import refusal
from gm.progress import FURTHER_PRECISION, RECORDING
from gm.result import Check, Diagnosis, Difference, Result
from gm.run.blame import Unavailable
from gm.run.runner import RealPass
from gm.schema import Golden, Site
from gm.store.format import hash_of
from gm.store.pending import Candidate
from gm.variant import Variant
from gm.workflows.check.baseline import BaselineChoice, baseline_is_behind, baseline_precisions, is_strict_cpu
from gm.workflows.check.candidate import (
    Checked,
    Disagreement,
    disagreement_with,
    disagreement_with_baseline,
    provenance_of,
    wants_candidate,
)
from gm.workflows.check.measuring import Measured, measure_here, require_pure, require_ran_on, require_watchable
from gm.workflows.check.model import ModelCheck
from gm.workflows.check.verdict import Verdict, shown
from gm.workflows.check.worth import with_worth


def with_candidates(check: ModelCheck) -> list[Checked]:
    """The result of each variant that has a verdict, with its candidates."""
    checked = {variant: Checked(check.result(verdict)) for variant, verdict in check.verdicts.items()}
    if wanted := _to_record(check):
        recording = _Recording(check)
        check.runner.clock.expect(RECORDING, *[FURTHER_PRECISION] * (len({"fp32", *check.declared}) - 1))
        with check.undisturbed():
            for variant in wanted:
                try:
                    checked[variant] = recording.record(variant, checked[variant].result)
                except Refusal as error:
                    checked[variant] = Checked.refused(checked[variant].result, error, check.policy)
    for variant, verdict in check.verdicts.items():
        if not (variant in wanted and check.policy.records) and verdict.passed and verdict.expectation:
            result = check.with_worth(checked[variant].result, verdict.outputs, verdict.expectation, verdict.deep)
            checked[variant] = Checked(result, checked[variant].candidates)
    return list(checked.values())


def _to_record(check: ModelCheck) -> list[Variant]:
    """One failure brings in every variant, since a new revision would leave stale the goldens of those that pass."""
    if not check.policy.leaves_candidates:
        return []
    wanted = [variant for variant, verdict in check.verdicts.items() if _is_wanted(check, verdict)]
    return list(check.verdicts) if any(check.verdicts[variant].disagrees for variant in wanted) else wanted


def _is_wanted(check: ModelCheck, verdict: Verdict) -> bool:
    if verdict.is_inconclusive and not check.policy.records:  # nothing is known of the result that would speak for it
        return False
    if wants_candidate(verdict, check.policy, check.declared if is_strict_cpu(verdict.key) else ()):
        return True
    if check.policy.mode != "regenerate":
        return False
    run, expected = check.runs[Variant(verdict.key.precision)], verdict.expectation
    return baseline_is_behind(check, verdict.outputs) or bool(
        expected and has_other_kernels(check.passes, run, expected)
    )


class _Recording:
    """What the variants of one model share: one measurement, and one baseline."""

    def __init__(self, check: ModelCheck) -> None:
        self._check = check
        self._measured: Measured | None = None
        self._baseline = BaselineChoice(check)
        self._baseline_only: list[Candidate] = []  # it waits for a variant that is not refused

    def record(self, variant: Variant, result: Result) -> Checked:
        """Measure, choose the baseline, and build the candidates."""
        check, run, verdict = self._check, self._check.runs[variant], self._check.verdicts[variant]
        if refused := _if_against_its_formula(check, run, result):
            return Checked(refused)
        measured = self._measure(run)
        if refused := _if_unsound(check, run, verdict, result):
            return Checked(refused)

        disagreement = disagreement_with(verdict, functools.partial(check.deeply, run))
        is_needed = disagreement.is_apart or baseline_is_behind(check, verdict.outputs)
        self._baseline_only += self._baseline.prepare(verdict.key, measured, is_needed=is_needed)

        candidate, result = self._build(measured, run, verdict, disagreement, result)
        result = result.warned(*measured.measurement.warnings, *self._baseline.notes)
        measured.measurement.warnings.clear()
        candidates, self._baseline_only = [candidate, *self._baseline_only], []
        return Checked(result, candidates)

    def _measure(self, run: RealPass) -> Measured:
        require_pure(self._check, run)
        require_watchable(self._check.runner)
        self._measured = self._measured or measure_here(self._check)
        require_ran_on(self._measured.measurement, self._check.runner.device.type)
        return self._measured

    def _build(
        self, measured: Measured, run: RealPass, verdict: Verdict, disagreement: Disagreement, result: Result
    ) -> tuple[Candidate, Result]:
        check, can_be_baseline = self._check, self._baseline.takes(verdict.key)
        also = baseline_precisions(check) if can_be_baseline else ()
        golden = measured.measurement.golden(verdict.key, verdict.outputs, also)
        disagreement = _also_to(check, run, self._baseline.golden, verdict, disagreement)
        found = _explain(check, run, verdict, disagreement)
        if found and check.policy.records:
            result = _explained(result, found, shown(disagreement.differences, disagreement.deep))
        if check.policy.records:
            result = _with_checks(check, run, result, golden)
        if can_be_baseline:
            self._baseline.golden = golden
        provenance = provenance_of(
            check.subject,
            verdict.key,
            verdict,
            disagreement,
            detect_context(check.runner.device),
            diagnosis=found or verdict.diagnosis,
            can_be_baseline=can_be_baseline,
        )
        return Candidate(golden, provenance), result


def _if_against_its_formula(check: ModelCheck, run: RealPass, result: Result) -> Result | None:
    """A refusal that nothing waives: the golden would hold one function, and its reference another."""
    found = check.passes.kernels(run.flags)
    if found.fault is None and found.obstacle:
        raise Refusal(None, "output", f"A kernel cannot be set against its formula: {found.obstacle}.")
    if found.fault is None:
        return None
    if result.status == "fail" and not check.policy.records and result.cause == "backend":
        return msgspec.structs.replace(result, recordable=False)
    return _refused_as(check, result, finding_of(check.runner, found.fault), found.fault.site, "")


def _refused_as(check: ModelCheck, result: Result, found: Explanation, site: Site, remedy: str) -> Result:
    unsound = Refusal(None, found.where or "output", f"{found.summary} {remedy}".rstrip())
    refused = Checked.refused(result, unsound, check.policy).result
    if refused.status != "refused":
        return refused
    return msgspec.structs.replace(
        refused, cause=found.cause, operator=found.operator, step=site.step, phase=site.phase
    )


def _if_unsound(check: ModelCheck, run: RealPass, verdict: Verdict, result: Result) -> Result | None:
    """A refusal, if an operator is unsound and no failed check has said so."""
    if check.policy.deep is False or (verdict.deep and _is_of_a_kernel(verdict.deep.fault)):
        return None
    accepted = verdict.expectation.accuracies if verdict.expectation else []
    fault = unaccepted(check.passes.examination(run.flags).operators or [], accepted) or _compiled_fault(check, run)
    try:
        fault = fault or fault_in_the_whole(check.passes, run)
    except Unavailable as error:
        if "blunt" not in check.runner.options.allow:
            problem = f"The model cannot be set against itself with formulas in place of its kernels: {error}."
            raise refusal("blunt", "output", problem) from error
    remedy = "To record it all the same, add --no-deep (--gm-no-deep in pytest)." * isinstance(fault, OperatorFault)
    return _refused_as(check, result, finding_of(check.runner, fault), fault.site, remedy) if fault else None


def _is_of_a_kernel(fault: AnyFault | None) -> bool:
    return fault is not None and (not isinstance(fault, Fault) or fault.kind == "compiled")


def _compiled_fault(check: ModelCheck, run: RealPass) -> AnyFault | None:
    deep = by_the_compiled_code(DeepVerdict(), check.passes, run)
    if deep.unavailable:
        raise refusal(
            "blunt",
            "torch.compile",
            f"Rounding would hide a fault of the compiled code, and {deep.unavailable['operators']}.",
        )
    return check.passes.regions(run.flags).fault or deep.fault


def _with_checks(check: ModelCheck, run: RealPass, result: Result, golden: Golden) -> Result:
    """Say which deep checks the recording ran, and what a pass against its golden will be worth."""
    ran: dict[Check, object] = {"reference": golden.reference, "operators": golden.record.accuracy}
    checks = dict.fromkeys([*result.checks, *(name for name, found in ran.items() if found)])
    expected = Expectation(golden, golden.record.key.precision)
    result = msgspec.structs.replace(result, checks=tuple(checks))
    recorded = expected.kernels_on(check.runner.device.type)
    deep = by_the_kernels(check.passes, run, recorded)
    deep = dataclasses.replace(deep, kernels=check.passes.examination(run.flags).kernels)
    deep = by_the_compiled_code(by_the_regions(deep, check.passes, run, recorded), check.passes, run)
    return with_worth(result, run.outputs, expected, deep, None)


def _also_to(
    check: ModelCheck, run: RealPass, new: Golden | None, verdict: Verdict, stored: Disagreement
) -> Disagreement:
    """Add a result's disagreement with the baseline that is being recorded beside it."""
    if new is None:
        return stored
    fresh = dataclasses.replace(verdict, golden=None)
    found = disagreement_with_baseline(fresh, new, hash_of(new), functools.partial(check.deeply, run))
    return found.joined(stored) if stored.baseline is None and found.is_apart else stored.joined(found)


def _explain(check: ModelCheck, run: RealPass, verdict: Verdict, disagreement: Disagreement) -> Diagnosis | None:
    """Why a result disagrees with the baseline, unless its own diagnosis or a divergent golden says so already."""
    is_known = verdict.passed and verdict.selection is not None and verdict.selection.entry.meta.divergent
    if disagreement.baseline is None or not disagreement.is_apart or verdict.diagnosis or is_known:
        return None
    return check.diagnose_against(run, verdict.key, disagreement.baseline, disagreement.differences, disagreement.deep)


def _explained(result: Result, diagnosis: Diagnosis, differences: Sequence[Difference]) -> Result:
    return msgspec.structs.replace(
        result,
        cause=diagnosis.cause,
        where=diagnosis.where,
        operator=diagnosis.operator,
        step=diagnosis.step,
        phase=diagnosis.phase,
        diagnosis=diagnosis,
        differences=tuple(differences),
    )
