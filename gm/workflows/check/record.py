"""Making a model's candidates: those that were asked for, and a baseline wherever one may be needed."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from gm.environment.detect import detect_context
from gm.errors import Refusal
from gm.result import Diagnosis, Difference, Result
from gm.run.runner import Run
from gm.schema import Golden
from gm.store.format import encode, md5_of
from gm.store.pending import Candidate
from gm.variant import Variant
from gm.workflows.check.baseline import BaselineChoice, baseline_is_behind, baseline_precisions, is_strict_cpu
from gm.workflows.check.candidate import Checked, Opposition, disputes, opposition_to, provenance_of, wants_candidate
from gm.workflows.check.measuring import Measured, measure_here, require_pure, require_ran_on
from gm.workflows.check.model import ModelCheck
from gm.workflows.check.verdict import Verdict


def with_candidates(check: ModelCheck) -> list[Checked]:
    """The result of each variant that has a verdict, with its candidates."""
    checked = {variant: Checked(check.result(verdict)) for variant, verdict in check.verdicts.items()}
    if wanted := _to_record(check):
        recording = _Recording(check)
        with check.undisturbed():
            for variant in wanted:
                try:
                    checked[variant] = recording.record(variant, checked[variant].result)
                except Refusal as refusal:
                    checked[variant] = Checked.refused(checked[variant].result, refusal, check.policy)
    return list(checked.values())


def _to_record(check: ModelCheck) -> list[Variant]:
    """One failure brings in every variant, since a new revision would leave stale the goldens of those that pass."""
    if not check.leaves_candidates:
        return []
    wanted = [variant for variant, verdict in check.verdicts.items() if _is_wanted(check, verdict)]
    return list(check.verdicts) if any(check.verdicts[variant].differences for variant in wanted) else wanted


def _is_wanted(check: ModelCheck, verdict: Verdict) -> bool:
    if wants_candidate(verdict, check.policy, check.declared if is_strict_cpu(verdict.key) else ()):
        return True
    return check.policy.mode == "regenerate" and baseline_is_behind(check, verdict.outputs)


class _Recording:
    """What the variants of one model share: one measurement, and one baseline."""

    def __init__(self, check: ModelCheck) -> None:
        self._check = check
        self._measured: Measured | None = None
        self._baseline = BaselineChoice(check)

    def record(self, variant: Variant, result: Result) -> Checked:
        """Measure, choose the baseline, and build the candidates."""
        check, run, verdict = self._check, self._check.runs[variant], self._check.verdicts[variant]
        measured = self._measure(run)

        opposition = opposition_to(verdict)
        is_needed = bool(opposition.differences) or baseline_is_behind(check, verdict.outputs)
        baseline_only = self._baseline.prepare(verdict.key, measured, is_needed=is_needed)

        candidate, result = self._build(measured, run, verdict, opposition, result)
        result = result.warned(*measured.measurement.warnings, *self._baseline.notes)
        measured.measurement.warnings.clear()
        return Checked(result, [candidate, *baseline_only])

    def _measure(self, run: Run) -> Measured:
        require_pure(self._check, run)
        self._measured = self._measured or measure_here(self._check)
        require_ran_on(self._measured.measurement, self._check.runner.device.type)
        return self._measured

    def _build(
        self, measured: Measured, run: Run, verdict: Verdict, opposition: Opposition, result: Result
    ) -> tuple[Candidate, Result]:
        check, can_be_baseline = self._check, self._baseline.takes(verdict.key)
        also = baseline_precisions(check) if can_be_baseline else ()
        golden = measured.measurement.golden(verdict.key, verdict.outputs, also)
        opposition = _also_to(self._baseline.golden, verdict, opposition)
        found = _explain(check, run, verdict, opposition)
        if found and check.policy.records:
            result = _explained(result, found, opposition.differences)
        if can_be_baseline:
            self._baseline.golden = golden
        provenance = provenance_of(
            check.subject,
            verdict.key,
            verdict,
            opposition.hashes,
            detect_context(check.runner.device),
            diagnosis=found or verdict.diagnosis,
            can_be_baseline=can_be_baseline,
        )
        return Candidate(golden, provenance), result


def _also_to(new: Golden | None, verdict: Verdict, stored: Opposition) -> Opposition:
    """Add a result's disagreement with the baseline that is being recorded beside it."""
    if new is None or not (differences := disputes(verdict.outputs, verdict.key.precision, new)):
        return stored
    hashes = (*stored.hashes, md5_of(encode(new)))
    if stored.baseline is None:
        return Opposition(hashes, new, differences)
    return Opposition(hashes, stored.baseline, stored.differences)


def _explain(check: ModelCheck, run: Run, verdict: Verdict, opposition: Opposition) -> Diagnosis | None:
    """Why a result disagrees with the baseline, unless its own diagnosis or a divergent golden says so already."""
    is_known = verdict.passed and verdict.selection is not None and verdict.selection.entry.meta.divergent
    if opposition.baseline is None or not opposition.differences or verdict.diagnosis or is_known:
        return None
    return check.diagnose_against(run, verdict.key, opposition.baseline, opposition.differences)


def _explained(result: Result, diagnosis: Diagnosis, differences: Sequence[Difference]) -> Result:
    return msgspec.structs.replace(
        result, cause=diagnosis.cause, where=diagnosis.where, diagnosis=diagnosis, differences=tuple(differences)
    )
