"""Making a model's candidates: those that were asked for, and a baseline wherever one may be needed."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import msgspec

from gm.compare.outputs import Outputs
from gm.diagnosis import random, stateful
from gm.environment.detect import CPU, detect_context
from gm.environment.flags import STRICT
from gm.errors import Refusal
from gm.key import Precision
from gm.measure.golden import Measurement
from gm.measure.noise import brief
from gm.measure.refusals import refusal
from gm.schema import Golden
from gm.store.format import encode, md5_of
from gm.workflows.check.candidate import Checked, Draft, disputes, is_outdated, opposed, propose, wants_candidate
from gm.workflows.check.model import Check
from gm.workflows.check.verdict import Verdict


def conclude(check: Check, verdicts: Sequence[Verdict]) -> list[Checked]:
    """The result of each verdict, with its candidates."""
    recording = _Recording(check)
    wanted = [verdict for verdict in verdicts if recording.wants(verdict)]
    if any(verdict.differences for verdict in wanted):
        wanted = list(verdicts)  # a new revision would leave the goldens of the precisions that pass stale
    checked = [Checked(check.result(verdict)) for verdict in verdicts]
    for verdict, item in zip(verdicts, checked, strict=True):
        if any(verdict is other for other in wanted):
            try:
                recording.record(verdict, item)
            except Refusal as refused:
                item.refuse(refused, check.policy)
    return checked


class _Recording:
    def __init__(self, check: Check) -> None:
        self._check, self._runner, self._subject = check, check.runner, check.subject
        self._anchor: Golden | None = None  # the result that can be the baseline
        self._notes: list[str] = []

    def wants(self, verdict: Verdict) -> bool:
        declared = self._check.declared if self._is_home(verdict) else ()
        if wants_candidate(verdict, self._check.policy, "run", declared):
            return True
        return self._check.policy.mode == "regenerate" and self._baseline_is_behind(verdict.outputs)

    def record(self, verdict: Verdict, item: Checked) -> None:
        self._require_pure(verdict.key.precision)
        self._require_ran_there(self._measurement, self._runner.device.type)
        opposes, apart = opposed(self._subject, verdict)
        needs_anchor = bool(apart) or self._baseline_is_behind(verdict.outputs)
        drafts: list[Draft] = []
        if needs_anchor and self._anchor is None and not self._is_home(verdict):
            drafts += self._companion()
        is_anchor = self._is_home(verdict) or (self._anchor is None and self._check.has_cpu is False)
        golden = self._measurement.golden(verdict.key, verdict.outputs, self._precisions if is_anchor else ())
        diagnosis, baseline = verdict.diagnosis, self._stored_baseline
        if self._anchor is not None and (off := disputes(verdict.outputs, verdict.key.precision, self._anchor)):
            opposes.append(md5_of(encode(self._anchor)))
            baseline, apart = (baseline, apart) if baseline else (self._anchor, off)
        if (
            baseline
            and apart
            and diagnosis is None
            and not (verdict.passed and verdict.selection and verdict.selection.entry.meta.divergent)
        ):
            diagnosis = self._check.diagnose_against(verdict, baseline, apart)
        if diagnosis is not verdict.diagnosis and diagnosis and self._check.policy.records:
            found = {
                "cause": diagnosis.cause,
                "where": diagnosis.where,
                "diagnosis": diagnosis,
                "differences": tuple(apart),
            }
            item.result = msgspec.structs.replace(item.result, **found)
        self._anchor = golden if is_anchor else self._anchor
        context = detect_context(self._runner.device)
        item.drafts += [
            propose(self._subject, golden, verdict, opposes, diagnosis, anchor=is_anchor, context=context),
            *drafts,
        ]
        item.result = item.result.warned(*self._measurement.warnings, *self._notes)
        self._measurement.warnings.clear()

    @functools.cached_property
    def _measurement(self) -> Measurement:
        """Noise is measured around a run at strict fp32, unless the model runs only under autocast."""
        runs, device = self._check.runs, self._runner.device
        if "fp32" in runs:
            return Measurement(self._runner, device, "fp32", runs["fp32"].outputs)
        try:
            return Measurement(self._runner, device, "fp32", self._runner.again(STRICT, compiled=True))
        except Exception:
            precision, run = next(iter(runs.items()))
            self._check.has_cpu = False
            return Measurement(self._runner, device, precision, run.outputs)

    @functools.cached_property
    def _stored_baseline(self) -> Golden | None:
        entry = self._subject.baseline
        return self._subject.store.read(entry) if entry else None

    @property
    def _precisions(self) -> set[Precision]:
        """A test names one precision at a time, so its baseline keeps the limits that other machines need."""
        kept = self._stored_baseline.record.precisions if self._stored_baseline and self._subject.test else ()
        return (
            {*self._check.declared, *kept}
            if self._stored_baseline and self._stored_baseline.record.origin == "run"
            else {*self._check.declared}
        )

    def _is_home(self, verdict: Verdict) -> bool:
        return verdict.key.backend == "cpu" and verdict.key.precision == "fp32"

    def _baseline_is_behind(self, outputs: Outputs) -> bool:
        baseline = self._stored_baseline
        if baseline is None:
            return True
        if baseline.record.origin == "imported":
            return self._check.policy.choice == "supersede"
        return is_outdated(baseline, outputs, "run", self._check.declared)

    def _companion(self) -> list[Draft]:
        """Strict fp32 on the CPU, beside a result from elsewhere."""
        if self._check.has_cpu is False:
            return []
        try:
            outputs = self._runner.again(STRICT, device=CPU)
            measurement = Measurement(self._runner, CPU, "fp32", outputs)
            self._require_ran_there(measurement, "cpu")
        except Exception as error:
            if self._check.has_cpu:
                problem = f"The baseline is recorded on the CPU, and the case does not run there ({brief(error)})."
                raise Refusal("", "output", f'{problem} Fix that, or declare devices=("cuda",).') from error
            self._check.has_cpu = False
            self._notes.append(
                f"The model does not run on the CPU ({brief(error)}), so this result serves as its baseline."
            )
            return []
        self._anchor = measurement.golden(self._check.key("fp32", CPU), outputs, self._precisions)
        entry, baseline = self._subject.baseline, self._stored_baseline
        opposes = [entry.meta.md5] if entry and baseline and disputes(outputs, "fp32", baseline) else []
        return [propose(self._subject, self._anchor, None, opposes, None, anchor=True, context=detect_context(CPU))]

    def _require_pure(self, precision: Precision) -> None:
        run = self._check.runs[precision]
        impurity = self._check.impurity(run)
        if impurity == "stateful":
            raise refusal("stateful", run.changed[0], stateful.describe(run.changed))
        if impurity == "random":
            found = random.finding(self._runner, run)
            raise refusal("random", found.where or "output", found.summary)

    @staticmethod
    def _require_ran_there(measurement: Measurement, kind: str) -> None:
        """No golden is labelled with a device that did not produce it."""
        used = measurement.ran_on()
        if used is not None and kind != "cpu" and kind not in used:
            raise Refusal(
                "", "output", f"Nothing ran on the {kind} device, so this is no golden for it. Use `--device cpu`."
            )
        if kind == "cpu" and (others := sorted((used or set()) - {"cpu", "meta"})):
            raise Refusal(
                "",
                "output",
                f"The model moved itself to {others[0]}, so this is no golden for the CPU. Run it on that device.",
            )
