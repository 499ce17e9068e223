"""A model under check: its runs and verdicts so far, and the steps of `path.check_model` that need the model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import msgspec
import torch

from gm.compare.expectation import Expectation
from gm.compare.outputs import Outputs
from gm.diagnosis.causes import diagnose, diagnose_impurity
from gm.diagnosis.fresh_process import repeats_in_subprocess
from gm.diagnosis.investigation import Investigation
from gm.environment.detect import CPU, detect_context, detect_key
from gm.environment.flags import Flags
from gm.environment.libraries import library_versions
from gm.errors import GmError, StoreError
from gm.judge.due import float32_suffices, is_as_recorded, needs_deep
from gm.judge.examination import RunObservers
from gm.judge.passes import Passes
from gm.judge.verdict import DeepVerdict, check_deeply, has_other_kernels
from gm.key import Key, Precision
from gm.progress import DEEP_CHECK
from gm.remedies import formula_stood_in, ranks_on_the_cpu
from gm.result import Diagnosis, Difference, Result
from gm.run.runner import RealPass, Runner
from gm.run.scripts.runner import ScriptRunner
from gm.schema import Golden
from gm.variant import Variant
from gm.workflows.check.draws import warnings_on_draws
from gm.workflows.check.verdict import Subject, Verdict
from gm.workflows.check.worth import with_worth
from gm.workflows.request import Policy


@dataclass
class ModelCheck:
    """One model on one device, in any number of variants."""

    subject: Subject
    runner: Runner
    policy: Policy
    declared: Sequence[Precision]
    has_cpu: bool | None = True  # whether the model runs on the CPU; None if only trying can tell
    is_borrowed: bool = False  # the caller goes on using the model, and gets whatever it raises
    runs: dict[Variant, RealPass] = field(default_factory=dict)
    verdicts: dict[Variant, Verdict] = field(default_factory=dict)

    def key(self, precision: Precision, device: torch.device | None = None) -> Key:
        return detect_key(device or self.runner.device, precision, self._libraries)

    def run(self, variant: Variant) -> RealPass:
        """Make the pass that is checked. The model's own value is kept only for a caller who wants it back."""
        flags, runner = Flags.of(variant.precision), self.runner
        if isinstance(runner, ScriptRunner) and self._expects_deep(variant):
            run = runner.run(flags, (observers := RunObservers(runner.device, with_digest=True)).all())
            self.passes.followed_by(flags, observers, run.outputs)
            run = run if observers.trusted(run.outputs) else runner.run(flags)
        else:
            run = runner.run(flags)
        self.runs[variant] = run if self.is_borrowed else replace(run, value=None)
        return self.runs[variant]

    def _expects_deep(self, variant: Variant) -> bool:
        """Before any pass. Equal results settle no check at 16 bits."""
        baseline = None if self.policy.records or self.policy.deep is False else self.subject.baseline_golden
        return baseline is not None and (baseline.record.rounds_itself or variant.precision != "fp32")

    def undisturbed(self) -> contextlib.AbstractContextManager[None]:
        """Leave a borrowed model and the random state as they are now, whatever passes are made inside."""
        return self.runner.undisturbed() if self.is_borrowed else contextlib.nullcontext()

    @functools.cached_property
    def passes(self) -> Passes:
        return Passes(self.runner, self.runner.device)

    def is_deep_due(self, run: RealPass, expected: Expectation, differences: Sequence[Difference]) -> bool:
        """At a recording, where the output check is not enough, or as the user says."""
        if self.policy.deep or self.policy.mode == "regenerate" or has_other_kernels(self.passes, run, expected):
            return True
        if not needs_deep(run.outputs, expected, differences):
            return False
        if is_as_recorded(self.passes, run, expected, self.key(run.flags.precision)):
            return False
        return bool(differences) or not float32_suffices(self.passes, run.outputs, expected)

    def deeply(
        self, run: RealPass, expected: Expectation | None, differences: Sequence[Difference]
    ) -> DeepVerdict | None:
        if expected is None or run.impurity or self.policy.deep is False:
            return None
        try:
            if not self.is_deep_due(run, expected, differences):
                return None
            self.runner.clock.expect(DEEP_CHECK)
            deep = check_deeply(self.passes, run, expected, differences)
            # Only a recording can put the new scores in place of the old ones, and that takes a reason.
            return replace(deep, departure=deep.departure or deep.rewritten) if self.policy.records else deep
        except GmError:
            raise
        except Exception as error:
            return DeepVerdict.stopped_by(error)

    def diagnose(self, run: RealPass, verdict: Verdict) -> Diagnosis | None:
        """Name the cause of a failure. A pure run that passes costs no further pass."""
        is_wanted = verdict.disagrees and (self.policy.diagnose or verdict.is_inconclusive)
        if verdict.expectation and (is_wanted or run.impurity):
            investigation = self.investigation(run, verdict, verdict.expectation)
            return diagnose(investigation) if is_wanted else diagnose_impurity(investigation)
        return None

    def result(self, verdict: Verdict) -> Result:
        context = {} if verdict.passed else detect_context(self.runner.device)
        result = verdict.result(exact=self.policy.exact, context=context).warned(
            *warnings_on_draws(self.runner, self.policy)
        )
        if isinstance(self.runner, ScriptRunner) and self.runner.lacks_gpus:
            result = result.warned(ranks_on_the_cpu(self.runner.script.processes))
        stood_in = self.runs[Variant(verdict.key.precision)].stood_in
        result = result.warned(*(formula_stood_in(name, why) for name, why in stood_in.items()))
        return msgspec.structs.replace(result, weights=self.runner.parts.short_precision(), stood_in=tuple(stood_in))

    def with_worth(self, result: Result, outputs: Outputs, expected: Expectation, deep: DeepVerdict | None) -> Result:
        return with_worth(result, outputs, expected, deep, "switched off" if self.policy.deep is False else None)

    def diagnose_against(
        self, run: RealPass, key: Key, baseline: Golden, differences: Sequence[Difference], deep: DeepVerdict | None
    ) -> Diagnosis | None:
        """Why a result disagrees with a baseline that it was not checked against."""
        if not self.policy.diagnose or key.precision not in baseline.record.precisions:
            return None
        strict = baseline if "fp32" in baseline.record.precisions else None
        on_cpu = strict if baseline.record.key.backend == "cpu" else None
        expected = Expectation(baseline, key.precision)
        return diagnose(Investigation(self.passes, run, key, expected, list(differences), strict, on_cpu, deep))

    def investigation(self, run: RealPass, verdict: Verdict, expected: Expectation) -> Investigation:
        key, device, subject = verdict.key, self.runner.device, self.subject
        on_cpu = self._golden_or_none(self.key("fp32", CPU)) if self.has_cpu is not False else None
        elsewhere = functools.partial(
            repeats_in_subprocess, subject.store.project.root, subject.case, device, key.precision
        )
        recorded = verdict.selection.entry.meta if verdict.selection else None
        return Investigation(
            self.passes,
            run,
            key,
            expected,
            verdict.differences,
            deep=verdict.deep,
            strict=self._golden_or_none(key.at("fp32")),
            on_cpu=on_cpu if on_cpu and (on_cpu.record.key.backend == "cpu" or device == CPU) else None,
            same_machine=recorded is not None and _is_same_machine(recorded.key, recorded.context, key, device),
            in_subprocess=None if subject.test else elsewhere,
        )

    @functools.cached_property
    def _libraries(self) -> dict[str, str]:
        packages = self.runner.parts.defining_packages()
        return library_versions(packages, self.runner.options.libraries, self.subject.store.project.root)

    def _golden_or_none(self, key: Key) -> Golden | None:
        try:
            return self.subject.golden_for(key)
        except StoreError:  # only a probe needs it, and that one is then unavailable
            return None


def _is_same_machine(old: Key, context: dict[str, str], new: Key, device: torch.device) -> bool:
    return msgspec.structs.replace(old, precision=new.precision) == new and context == detect_context(device)
