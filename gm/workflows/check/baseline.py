"""Choosing the result of a recording that can become the baseline, and what that has to hold."""

from __future__ import annotations

from gm.compare.outputs import Outputs
from gm.diagnosis.kernels import finding_of
from gm.environment.detect import CPU, detect_context
from gm.environment.flags import STRICT
from gm.errors import Refusal
from gm.key import Key, Precision
from gm.run.blame import Unavailable
from gm.schema import Golden
from gm.store.pending import Candidate
from gm.workflows.check.candidate import Disagreement, disputes, is_outdated, provenance_of
from gm.workflows.check.measuring import Measured, measure_on_cpu
from gm.workflows.check.model import ModelCheck


class BaselineChoice:
    """Strict fp32 on the CPU is the baseline. Where the model cannot run so, the first result is."""

    def __init__(self, check: ModelCheck) -> None:
        self._check = check
        self._has_cpu = check.has_cpu
        self.golden: Golden | None = None  # the one chosen so far
        self.notes: list[str] = []

    def prepare(self, key: Key, measured: Measured, *, is_needed: bool) -> list[Candidate]:
        """Make a baseline-only candidate, if a baseline is needed and the result for this key cannot be one."""
        if not measured.is_strict:
            self._has_cpu = False
        if not is_needed or self.golden is not None or self.takes(key):
            return []
        if self._check.runner.device == CPU and (fault := self._check.passes.kernels(STRICT).fault):
            found = finding_of(self._check.runner, fault)
            raise Refusal(None, found.where or "output", f"The baseline is recorded at fp32. {found.summary}")
        try:
            on_cpu = measure_on_cpu(self._check)
        except Unavailable as error:
            self._do_without_cpu(error)
            return []
        self.golden = on_cpu.measurement.golden(
            self._check.key("fp32", CPU), on_cpu.outputs, baseline_precisions(self._check)
        )
        return [self._baseline_only(self.golden, on_cpu.outputs)]

    def takes(self, key: Key) -> bool:
        """Whether the result for this key can be the baseline."""
        return is_strict_cpu(key) or (self.golden is None and self._has_cpu is False)

    def _do_without_cpu(self, error: Unavailable) -> None:
        if self._has_cpu:
            problem = f"The baseline is recorded on the CPU, and the case does not run there ({error})."
            raise Refusal(None, "output", f'{problem} Fix that, or declare devices=("cuda",).') from error
        self._has_cpu = False
        self.notes.append(f"The model does not run on the CPU ({error}), so this result serves as its baseline.")

    def _baseline_only(self, golden: Golden, outputs: Outputs) -> Candidate:
        subject = self._check.subject
        entry, stored = subject.baseline, subject.baseline_golden
        is_apart = stored is not None and disputes(outputs, "fp32", stored, golden)
        disagreement = Disagreement((entry.meta.md5,) if entry and is_apart else (), stored)
        context = detect_context(CPU)
        return Candidate(
            golden, provenance_of(subject, golden.record.key, None, disagreement, context, can_be_baseline=True)
        )


def is_strict_cpu(key: Key) -> bool:
    return key.backend == "cpu" and key.precision == "fp32"


def baseline_precisions(check: ModelCheck) -> set[Precision]:
    """The precisions that a new baseline holds limits for.

    A test names one precision at a time, so its baseline keeps the limits that other machines need.
    """
    stored = check.subject.baseline_golden
    kept = stored.record.precisions if stored and check.subject.test and stored.record.origin == "run" else ()
    return {*check.declared, *kept}


def baseline_is_behind(check: ModelCheck, outputs: Outputs) -> bool:
    """Whether the stored baseline is absent, an import that is to be replaced, or lacks an option of the case."""
    stored = check.subject.baseline_golden
    if stored is None:
        return True
    if stored.record.origin == "imported":
        return check.policy.choice == "supersede"
    return is_outdated(stored, outputs, "run", check.declared)
