"""What the deep checks conclude, together with the output check."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gm.compare.differences import failures
from gm.compare.discrete import are_all_discrete
from gm.compare.expectation import Expectation
from gm.judge.behind import behind_the_result
from gm.judge.compiled import course_fault, in_float32, in_own_dtypes
from gm.judge.departure import Departure
from gm.judge.due import is_unchanged
from gm.judge.examination import Examination
from gm.judge.excuses import coarser_decision, is_drift, tie_behind, with_plain_gradients
from gm.judge.faults import AnyFault, Fault, OperatorFault
from gm.judge.gaps import result_fault, step_fault
from gm.judge.kernels.findings import Biases
from gm.judge.outdated import is_far_from_its_golden, is_of_other_dtypes
from gm.judge.passes import Passes
from gm.judge.reference import check_reference, float64_for
from gm.judge.ties import may_be_drift
from gm.limits import COURSE_GRADIENTS, OPERATOR
from gm.outcome import Outcome
from gm.remedies import NEVER_THE_FUNCTION
from gm.result import UNBOUNDED, Check, Difference
from gm.run.blame import Unavailable, brief
from gm.run.runner import RealPass
from gm.run.trace.prints import StepOutputs
from gm.schema import Accuracy, Site


@dataclass(frozen=True)
class DeepVerdict:
    checks: tuple[Check, ...] = ()  # those that ran
    departure: Departure | None = None  # from the reference
    fault: AnyFault | None = None
    tie: str | None = None  # the place of the decision that explains why a result differs
    drifts: bool = False  # the output check has failed by rounding alone: a run's, or a rough kernel's
    rewritten: Departure | None = None  # as in `ReferenceVerdict`
    slack: float = 1.0  # of the reference's limit
    kernels: dict[str, float] = field(default_factory=dict)  # as in `Examination`
    formulas: dict[str, float] = field(default_factory=dict)  # the same for kernels and regions, in both directions
    unavailable: dict[Check, str] = field(default_factory=dict)  # why a check that was due could not run, or not wholly

    @classmethod
    def stopped_by(cls, error: Exception) -> DeepVerdict:
        """The verdict of checks that an error has ended, be it the model's or gm's own."""
        if isinstance(error, Unavailable):
            return cls(unavailable={"reference": str(error)})
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        return cls(unavailable={"reference": f"gm itself failed at {place}, with {brief(error)}"})

    @property
    def differences(self) -> list[Difference]:
        return self.departure.differences if self.departure else []

    @property
    def is_same_function(self) -> bool:
        return "reference" in self.checks and not self.departure

    @property
    def failed(self) -> bool:
        return bool(self.departure or self.fault)

    @property
    def site(self) -> Site | None:
        return self.departure.start if self.departure else self.fault.site if self.fault else None

    @property
    def excuses(self) -> bool:
        """Whether a failed output check is explained."""
        return self.tie is not None or self.drifts

    def outcomes(self, differences: Sequence[Difference]) -> dict[Check, Outcome]:
        """`differences` are those of the output check."""
        found: dict[Check, Outcome] = dict.fromkeys(self.checks, "passed")
        found |= dict.fromkeys(self.unavailable, "unavailable")
        if self.failed:
            found["reference" if self.departure else "operators"] = "failed"
        return {"output": "passed" if not differences else "excused" if self.excuses else "failed", **found}

    def shown(self, differences: Sequence[Difference]) -> Sequence[Difference]:
        """The output check's differences, or else the reference's. Those are all there is to a run that may drift."""
        may_drift = all(each.site.step is not None for each in differences) and may_be_drift(differences)
        return self.differences or differences if may_drift else differences


def check_deeply(
    passes: Passes, run: RealPass, expected: Expectation, differences: Sequence[Difference]
) -> DeepVerdict:
    """`differences` are those of the output check. The first check that fails or cannot run settles the verdict."""
    recorded = expected.kernels_on(passes.device.type)
    of_kernels = by_the_kernels(passes, run, recorded)
    if of_kernels.failed or of_kernels.unavailable:
        return of_kernels
    if _are_gaps_due(run, expected) or passes.runner.starts_slowly:
        passes.follow(run.flags)
    if expected.accuracies and (not differences or passes.has_examiner(run.flags)):
        passes.expect_examination(run.flags)
    verdict = replace(_by_the_reference(passes, run, expected, bool(differences)), formulas=of_kernels.formulas)
    checks: list[Callable[[DeepVerdict], DeepVerdict]] = [
        lambda so_far: by_the_operators(so_far, passes.screening(run.flags), expected),
        lambda so_far: _by_the_gaps(so_far, passes, run, expected),
        lambda so_far: by_the_regions(so_far, passes, run, recorded),
        lambda so_far: by_the_compiled_code(so_far, passes, run) if "reference" in so_far.checks else so_far,
        lambda so_far: _by_its_course(so_far, passes, run, expected) if "reference" in so_far.checks else so_far,
        lambda so_far: _with_excuse(so_far, passes, run, expected, differences) if differences else so_far,
    ]
    for check in checks if expected.accuracies else ():
        if not verdict.failed and not verdict.unavailable:
            verdict = check(verdict)
    return verdict


def has_other_kernels(passes: Passes, run: RealPass, expected: Expectation) -> bool:
    """Whether one runs that the golden has not measured, or one that it has does not. No output settles that."""
    recorded = expected.kernels_on(passes.device.type)
    return bool(run.kernels - recorded.keys() or _lost(run, recorded))


def _lost(run: RealPass, recorded: Biases) -> list[str]:
    """A kernel may run in one dtype and not in another."""
    return [name for name in run.stood_in if name in recorded and name not in run.kernels]


def by_the_kernels(passes: Passes, run: RealPass, recorded: Biases) -> DeepVerdict:
    """It comes first, since the reference runs a kernel's formula and says nothing of the kernel."""
    for name in _lost(run, recorded):
        why = f"{name} ran when the golden was recorded, and now raises {run.stood_in[name]}"
        return DeepVerdict(unavailable={"operators": why})
    found = passes.kernels(run.flags)
    if fault := found.first_fault(recorded):
        return DeepVerdict(("operators",), fault=fault)
    return DeepVerdict(
        formulas=found.sees(recorded), unavailable={"operators": found.obstacle} if found.obstacle else {}
    )


def by_the_regions(verdict: DeepVerdict, passes: Passes, run: RealPass, recorded: Biases) -> DeepVerdict:
    """A region that cannot be judged is left to the checks of the whole model, and `sees` is theirs."""
    found = passes.regions(run.flags)
    verdict = _seeing(verdict, passes, run, UNBOUNDED) if found.obstacle else verdict
    return replace(verdict, fault=found.first_fault(recorded), formulas=verdict.formulas | found.sees(recorded))


def _seeing(verdict: DeepVerdict, passes: Passes, run: RealPass, least: float) -> DeepVerdict:
    """`least` is the smallest change of the compiled model that fails, unless its regions have been judged."""
    regions = passes.regions(run.flags)
    is_judged = regions.readings and not regions.obstacle
    return verdict if is_judged else replace(verdict, kernels=verdict.kernels | {"the compiled model": least})


def unaccepted(faults: Sequence[OperatorFault], accuracies: Sequence[Accuracy]) -> OperatorFault | None:
    """The first fault that no golden was recorded with."""
    for fault in faults:
        known = (each.operators[fault.operator] for each in accuracies if fault.operator in each.operators)
        if all(fault.error.over(OPERATOR.limit(error)) > 1 for error in known):
            return fault
    return None


def _by_the_reference(passes: Passes, run: RealPass, expected: Expectation, differs: bool) -> DeepVerdict:
    """`differs` says that the output check has failed."""
    if expected.source is None:
        return DeepVerdict()
    float64 = float64_for(passes, run.flags, expected)
    if differs:  # a diagnosis and a candidate are likely to follow
        float64.expect_trace()
    try:
        if is_far_from_its_golden(passes, run, expected):
            return DeepVerdict(unavailable={"reference": NEVER_THE_FUNCTION})
        found = check_reference(float64, expected)
    except Unavailable as error:
        return DeepVerdict(unavailable={"reference": str(error)})
    is_in_doubt = found.departure and (passes.runner.is_run or not differs)
    if is_in_doubt and is_of_other_dtypes(float64, expected, found.slack):
        return DeepVerdict(unavailable={"reference": NEVER_THE_FUNCTION})
    if found.rewritten and (differs or found.tie):  # other scores are excused only by the very same choices
        return DeepVerdict(("reference",), found.rewritten, slack=found.slack)
    return DeepVerdict(("reference",), found.departure, tie=found.tie, rewritten=found.rewritten, slack=found.slack)


def by_the_operators(verdict: DeepVerdict, examination: Examination, expected: Expectation) -> DeepVerdict:
    """The modules are due only if they could be examined at a recording."""
    stopped = replace(verdict, unavailable=verdict.unavailable | {"operators": examination.obstacle or ""})
    if examination.operators is None:
        return stopped
    verdict = replace(verdict, checks=(*verdict.checks, "operators"), kernels=examination.kernels)
    if operator := unaccepted(examination.operators, expected.accuracies):
        return replace(verdict, fault=operator)
    if not (recorded := [accuracy for accuracy in expected.accuracies if accuracy.unit is not None]):
        return verdict
    if examination.modules is None:
        return stopped
    return replace(verdict, fault=examination.modules.first_fault(recorded, expected.modules))


def _by_the_gaps(verdict: DeepVerdict, passes: Passes, run: RealPass, expected: Expectation) -> DeepVerdict:
    outputs = run.outputs
    if not isinstance(outputs, StepOutputs):
        return replace(verdict, fault=result_fault(passes, run, expected)) if "reference" in verdict.checks else verdict
    if "nonfinite" not in passes.runner.options.allow and (fault := _overflow(outputs)):
        return replace(verdict, fault=fault)
    if not _are_gaps_due(run, expected):
        return verdict
    try:
        gaps = passes.gaps(run.flags)
    except Unavailable as error:
        return replace(verdict, unavailable={"operators": str(error)})
    steps = expected.reference.record.steps if expected.reference else None
    known = {*expected.modules, *(steps.tensors if steps else ())}
    return replace(verdict, fault=step_fault(gaps, expected.accuracies, known))


def _are_gaps_due(run: RealPass, expected: Expectation) -> bool:
    has_limits = any(each.phases for each in expected.accuracies)
    return isinstance(run.outputs, StepOutputs) and has_limits and not _rounds_as_recorded(run.outputs, expected)


def _rounds_as_recorded(outputs: StepOutputs, expected: Expectation) -> bool:
    """Only equal gradients show that. Tokens, labels and the rows that they pick say nothing of their scores."""
    return outputs.prints.has_gradients and not expected.has_scores and is_unchanged(outputs, expected.golden)


def _overflow(outputs: StepOutputs) -> Fault | None:
    found = [(each.site, each.path) for each in outputs if not each.comparator.is_finite(each.fields)]
    if weight := outputs.prints.first_not_finite():
        found.append((weight, weight.name))
    site, path = min(found, key=lambda each: each[0].order, default=(None, ""))
    return None if site is None else Fault.by_rms("overflow", site, math.inf, 1.0, path)


def by_the_compiled_code(verdict: DeepVerdict, passes: Passes, run: RealPass) -> DeepVerdict:
    """In float32 the output check sees compiled code sharply by itself, unless the result is discrete."""
    runner = passes.runner
    if not runner.reach.is_compiled or runner.draws:
        return verdict
    modules, is_chosen = passes.examination(run.flags).modules, are_all_discrete(run.outputs)
    unit = modules.limits(run.flags.precision)[0] if modules else 0
    if not (unit or is_chosen):
        return verdict
    fault, seen = in_own_dtypes(passes, run, unit) if unit else (None, 0.0)
    try:
        if is_chosen and not fault:
            fault, seen_behind = behind_the_result(passes)
            seen = max(seen, seen_behind)
        verdict = _seeing(verdict, passes, run, seen)
        return replace(verdict, fault=fault or (in_float32(passes, run) if unit else None))
    except Unavailable as error:
        verdict = _seeing(verdict, passes, run, seen or UNBOUNDED)
        why: dict[Check, str] = {"operators": f"a float32 copy of the compiled model does not run ({error})"}
        return verdict if "blunt" in runner.options.allow else replace(verdict, unavailable=verdict.unavailable | why)


def _by_its_course(verdict: DeepVerdict, passes: Passes, run: RealPass, expected: Expectation) -> DeepVerdict:
    """The other checks of a run have followed its eager code."""
    runner, outputs = passes.runner, run.outputs
    if not isinstance(outputs, StepOutputs) or not runner.reach.is_compiled or runner.draws:
        return verdict
    if _rounds_as_recorded(outputs, expected):
        return verdict
    fault = course_fault(passes, run, float64_for(passes, run.flags, expected))
    return replace(_seeing(verdict, passes, run, COURSE_GRADIENTS.floor()), fault=fault)


def _with_excuse(
    verdict: DeepVerdict, passes: Passes, run: RealPass, expected: Expectation, differences: Sequence[Difference]
) -> DeepVerdict:
    """For a failed output check, when all the other checks have passed."""
    modules = passes.examination(run.flags).modules
    if "reference" in verdict.checks and passes.runner.is_run:
        drifts = is_drift(passes, run, expected, differences)
        return replace(verdict, drifts=drifts, tie=verdict.tie if drifts else None)
    if "reference" not in verdict.checks or modules is None:
        return replace(verdict, tie=None)
    if mended := with_plain_gradients(passes, run, differences):
        run, differences = mended, failures(mended.outputs, expected.golden, expected.precision)
        if not differences:
            return replace(verdict, drifts=True, tie=None)
    tie = tie_behind(passes, run, expected, differences, verdict.tie)
    fault = coarser_decision(modules, passes, expected) if tie else None
    return replace(verdict, tie=None if fault else tie, fault=fault)
