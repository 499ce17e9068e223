"""Checking a model's forms, after its eager variants. A form has no golden, so it leaves no candidate."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
import torch

from gm.cases.declare import Case
from gm.cases.discover import user_traceback
from gm.cases.forms import Form
from gm.environment.detect import CPU, detect_context, why_unsupported
from gm.environment.flags import Flags
from gm.environment.libraries import installed_versions, library_versions
from gm.errors import UsageError
from gm.forms.comparison import EagerPass, FormRuns, FormVerdict
from gm.forms.diagnosis import diagnose_form
from gm.forms.eager import Eager
from gm.forms.engine import Engine
from gm.forms.execute import Execute, Mode, Product, execute
from gm.forms.itself import check_itself
from gm.forms.ranks.launch import RankError, Ranks
from gm.forms.ranks.protocol import Job, RankSetup
from gm.forms.source import CaseSource, Conditions, Model, Source, given_source, prepared
from gm.forms.verdict import judge_form
from gm.key import Precision
from gm.outcome import Outcome, decide
from gm.remedies import ONLY_YIELDS, bluntness, form_without_copy, ranks_on_the_cpu
from gm.result import BLUNT, Check, Diagnosis, Difference, Result
from gm.run.scripts.runner import ScriptRunner
from gm.variant import Variant
from gm.workflows.check.candidate import Checked
from gm.workflows.check.model import ModelCheck
from gm.workflows.check.script_forms import check_script_form
from gm.workflows.check.verdict import Verdict

_OF_A_PLACE = ("where", "step", "phase", "source", "expected_where", "expected_source", "variation")


def check_case_forms(
    check: ModelCheck, case: Case, variants: Sequence[Variant], deadline: float | None, *, in_full: bool = False
) -> list[Checked]:
    """`deadline` is on the clock of `time.monotonic`. `in_full` looks into forms that pass, too."""
    source = CaseSource(case, eager=check.runner.parts)
    return _Forms(check, source, case.forms, deadline, in_full).run(variants)


def check_given_forms(
    check: ModelCheck, inputs: object, forms: Mapping[str, str | Form], variants: Sequence[Variant]
) -> list[Checked]:
    """For a model that a test built. It is copied as it was before its pass."""
    for name, form in forms.items():
        if Engine.of(form).form.processes > 1:
            raise UsageError(
                f"The form {name} needs several processes, and each has to build the model. Declare it in a @gm.case."
            )
    with check.undisturbed():
        return _Forms(check, given_source(check.runner.model, inputs), forms).run(variants)


@dataclass
class _Forms:
    check: ModelCheck
    source: Source
    forms: Mapping[str, str | Form]
    deadline: float | None = None
    in_full: bool = False
    _ranks: dict[int, Ranks] = field(default_factory=dict)  # by their number
    _eagers: dict[torch.device, Eager] = field(default_factory=dict)
    _runs: dict[str, FormRuns] = field(default_factory=dict)  # of the form at hand, which holds its results

    def run(self, variants: Sequence[Variant]) -> list[Checked]:
        """Forms with ranks run last, as one that hangs takes most of the time that is left."""
        engines = {variant: Engine.of(self.forms[variant.form]) for variant in variants if variant.form}
        try:
            in_turn = sorted(engines, key=lambda variant: engines[variant].form.processes)
            results = {variant: self._result(engines[variant], variant.precision) for variant in in_turn}
        finally:
            self._close_ranks()
        return [Checked(results[variant]) for variant in engines]

    def _eager_on(self, device: torch.device) -> Eager:
        if device not in self._eagers:
            self._eagers[device] = Eager(self.check.runner, self._fresh, device)
        return self._eagers[device]

    def _fresh(self) -> tuple[Model, object]:
        """A model that is copied has to be as it was before its pass."""
        self.check.runner.rewind()
        return self.source()

    def _result(self, engine: Engine, precision: Precision) -> Result:
        check, verdict = self.check, self.check.verdicts.get(Variant(precision))
        subject, name = check.subject, engine.form.name
        bare = functools.partial(Result, case=subject.case, test=subject.test, precision=precision, form=name)
        if verdict is None or not verdict.passed:
            return bare(status="unsupported", message="the eager model has to pass first")
        is_script = isinstance(check.runner, ScriptRunner)
        if not is_script and (reason := self._why_not(engine, precision)):
            return bare(status="unsupported", message=reason)
        try:
            if not engine.is_built_in:
                library_versions((), engine.form.libraries, None)
            if is_script:
                return check_script_form(check, self.forms[name], Variant(precision))
            if engine.splits:
                return self._with_itself(engine, verdict, precision)
            if name not in self._runs:
                self._runs = {name: self._runs_of(engine)}
            return self._judged(self._runs[name], verdict)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a conversion may call sys.exit
            text = error.text if isinstance(error, RankError) else user_traceback(error)
            return bare(
                status="error",
                key=verdict.key,
                message=text.message,
                problem=text.problem,
                environment=_versions(engine),
            )

    def _why_not(self, engine: Engine, precision: Precision) -> str | None:
        form = engine.form
        if engine.absent:
            return engine.absent
        if not engine.has_steps and self.check.runner.is_run:
            return "the form cannot take a run of steps"
        if not engine.has_draws and self._eager_on(self.check.runner.device).draws:
            return "the form would draw other random numbers than the eager model"
        if precision != "fp32" and (engine.is_float32_only or (form.budget and "fp32" in self.check.declared)):
            return "the form is checked at fp32 only"
        if form.processes == 1:
            return None
        if not torch.distributed.is_available():
            return "this build of torch has no torch.distributed"
        if self._device_of(engine) == self.check.runner.device:
            return None
        reason = "the case does not run on the CPU" if self.check.has_cpu is False else why_unsupported(CPU, precision)
        return reason and f"it needs {form.processes} GPUs: {reason}"

    def _device_of(self, engine: Engine) -> torch.device:
        device, count = self.check.runner.device, engine.form.processes
        has_enough = device.type == "cuda" and torch.cuda.device_count() >= count
        return device if count == 1 or (has_enough and torch.distributed.is_nccl_available()) else CPU

    def _runs_of(self, engine: Engine) -> FormRuns:
        device, runner = self._device_of(engine), self.check.runner
        mode = Mode(runner.options.backward, runner.step_end)

        def here(conditions: Conditions) -> list[Product]:
            return [execute(engine, self._fresh, conditions, device, mode)]

        run = here if engine.form.processes == 1 else self._in_ranks(engine, device, mode)
        return FormRuns(engine, run, self._eager_on(device))

    def _in_ranks(self, engine: Engine, device: torch.device, mode: Mode) -> Execute:
        source, count, subject = self.source, engine.form.processes, self.check.subject
        assert isinstance(source, CaseSource)
        if count not in self._ranks:
            self._close_ranks()
            threads = max(1, torch.get_num_threads() // count)
            order = RankSetup(subject.store.project.root, subject.case, count, device != CPU, threads)
            self._ranks[count] = Ranks(order, self.deadline)
        if source.is_shared is None:
            self._fresh()
        return lambda conditions: self._ranks[count].run(Job(engine.form.name, conditions, mode, source.is_shared))

    def _close_ranks(self) -> None:
        while self._ranks:
            self._ranks.popitem()[1].close()

    def _with_itself(self, engine: Engine, eager: Verdict, precision: Precision) -> Result:
        runner, flags = self.check.runner, Flags.of(precision)
        with prepared(self._fresh, Conditions(flags), runner.device) as (model, inputs):
            found = check_itself(engine.form.name, model, inputs, runner.device, flags)
        diagnosis = found.diagnosis if found.diagnosis.cause or self.in_full else None
        checks: tuple[Check, ...] = ("output", "reference")
        return self._of_form(engine, eager, diagnosis, found.differences, checks, found.sees).warned(*found.caveats)

    def _of_form(
        self,
        engine: Engine,
        eager: Verdict,
        diagnosis: Diagnosis | None,
        differences: Sequence[Difference],
        checks: tuple[Check, ...],
        sees: float | None,
    ) -> Result:
        runner, cause = self.check.runner, diagnosis.cause if diagnosis else None
        result = eager.result(exact=False, context=detect_context(runner.device))
        return msgspec.structs.replace(
            result,
            form=engine.form.name,
            status="fail" if cause else "pass",
            cause=cause,
            diagnosis=diagnosis,
            differences=tuple(differences),
            checks=checks,
            sees=None if cause else sees or None,
            weights=runner.parts.short_precision(),
            environment=(*result.environment, *_versions(engine)) if cause == "form" else (),
            warnings=(),
            **{field: getattr(diagnosis, field, None) for field in _OF_A_PLACE},
        )

    def _judged(self, form: FormRuns, eager: Verdict) -> Result:
        check, engine = self.check, form.engine
        assert eager.expectation is not None
        tie = eager.deep.tie if eager.deep and eager.differences else None
        verdict = judge_form(form, EagerPass(eager.expectation, tie, check.policy.deep))
        found, diagnosis = verdict.decisive, None
        if found.failed or self.in_full:
            diagnosis = diagnose_form(form, found, eager.outputs, runs_again=check.policy.diagnose)
        shown = [each for each in found.differences if (found.failed and each.failed) or engine.form.budget]
        outcomes: dict[Check, Outcome] = {"output": "failed" if found.failed else "passed"}
        if verdict.obstacle and "blunt" not in check.runner.options.allow:
            outcomes["reference"] = "unavailable"
        if (decision := decide(outcomes)) == "inconclusive":
            diagnosis = Diagnosis(cause=decision, summary=form_without_copy(verdict.obstacle or ""))
        result = self._of_form(engine, eager, diagnosis, shown, verdict.checks, verdict.sees)
        return result.warned(*self._warnings(engine, verdict, passed=decision == "pass"))

    def _warnings(self, engine: Engine, verdict: FormVerdict, *, passed: bool) -> list[str]:
        warnings, device = list(verdict.caveats), self.check.runner.device
        if self._device_of(engine) != device:
            warnings.append(ranks_on_the_cpu(engine.form.processes))
        if not passed:
            return warnings
        if verdict.obstacle and self.check.runner.is_run:
            warnings.append(ONLY_YIELDS)
        if verdict.tie:
            warnings.append(f"The form differs by a tie: rounding tipped {verdict.tie} the other way.")
        if verdict.sees > BLUNT and not engine.form.budget:
            is_own = any(output.tolerance for output in verdict.decisive.ranks[0])
            if "reference" not in verdict.checks:
                why = bluntness(verdict.sees, "no copy" if verdict.obstacle else "switched off", verdict.obstacle or "")
            elif verdict.is_coarse and not is_own:
                why = bluntness(verdict.sees, "kernel", "the form")
            else:
                why = bluntness(verdict.sees, "tolerance" if is_own else "noisy form")
            warnings.append(why)
        return warnings


def _versions(engine: Engine) -> tuple[str, ...]:
    versions = {"torch": torch.__version__, **installed_versions(engine.form.libraries)}
    return (f"the form uses {', '.join(f'{name} {version}' for name, version in versions.items())}",)
