"""When the deep checks run, and what they conclude together with the output check."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from gm.compare.differences import failures, is_identical
from gm.compare.expectation import Expectation
from gm.compare.outputs import SCORES, Outputs, as_recorded, with_values
from gm.compare.sharpness import sees
from gm.deep.compiled import CompiledFault, in_float32, in_own_dtypes
from gm.deep.gaps import GapFault, gap_fault
from gm.deep.modules import ModuleErrors, ModuleFault
from gm.deep.operators import OperatorFault
from gm.deep.outdated import NEVER_THE_FUNCTION, is_far_from_its_golden, is_of_other_dtypes
from gm.deep.passes import DeepPasses, Examination
from gm.deep.reference import check_reference, may_be_a_tie, reference_failures, tipped_in
from gm.outcome import Outcome
from gm.result import BLUNT, Check, Difference
from gm.run.blame import Unavailable, brief
from gm.run.runner import Run
from gm.schema import Accuracy

_STILL_THE_SAME = 2  # an operator that was accepted as unsound may be this many times as far off


@dataclass(frozen=True)
class DeepVerdict:
    checks: tuple[Check, ...] = ()  # those that ran
    differences: list[Difference] = field(default_factory=list)  # from the reference
    operator: OperatorFault | None = None
    module: ModuleFault | None = None
    compiled: CompiledFault | None = None
    gap: GapFault | None = None
    tie: str | None = None  # the place of the decision that explains why a result differs
    slack: float = 1.0  # of the reference's limit
    kernels: dict[str, float] = field(default_factory=dict)  # as in `Examination`
    unavailable: dict[Check, str] = field(default_factory=dict)  # why a check that was due could not run, or not wholly

    @classmethod
    def stopped_by(cls, error: Exception) -> DeepVerdict:
        """The verdict of checks that an error has ended, be it the model's or gm's own."""
        if isinstance(error, Unavailable):
            return cls(unavailable={"reference": str(error)})
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return cls(
            unavailable={
                "reference": f"gm itself failed at {Path(frame.filename).name}:{frame.lineno}, with {brief(error)}"
            }
        )

    @property
    def is_same_function(self) -> bool:
        return "reference" in self.checks and not self.differences

    @property
    def failed(self) -> bool:
        return bool(self.differences or self.operator or self.module or self.compiled or self.gap)

    @property
    def excuses(self) -> bool:
        """Whether a failed output check is explained."""
        return self.tie is not None

    def outcomes(self, differences: Sequence[Difference]) -> dict[Check, Outcome]:
        """`differences` are those of the output check."""
        found: dict[Check, Outcome] = dict.fromkeys(self.checks, "passed")
        found |= dict.fromkeys(self.unavailable, "unavailable")
        if self.failed:
            found["reference" if self.differences else "operators"] = "failed"
        return {"output": "passed" if not differences else "excused" if self.excuses else "failed", **found}

    def shown(self, differences: Sequence[Difference]) -> Sequence[Difference]:
        """The output check's differences, or else the reference's."""
        return differences or self.differences


_Verdict = TypeVar("_Verdict", bound=DeepVerdict)


def needs_deep(outputs: Outputs, expected: Expectation, differences: Sequence[Difference]) -> bool:
    """Whether the output check fails, is blunt, or has passed a change that the reference's local limit would see.

    Equal bits settle only a sharp check: rounding to 16 bits, or to an integer, erases a small change.
    """
    reference = expected.reference
    if reference is None and not expected.accuracies:
        return False
    if differences or (reference and any(output.path.endswith(SCORES) for output in reference.record.outputs)):
        return True
    seen = sees(expected.golden, expected.precision, outputs)
    if any(seen.get(output.path, 0) > BLUNT and not output.tolerance for output in outputs):
        return True
    if reference is None or is_identical(outputs, expected.golden):
        return False
    return bool(reference_failures(outputs, reference))


def check_deeply(passes: DeepPasses, run: Run, expected: Expectation, differences: Sequence[Difference]) -> DeepVerdict:
    """`differences` are those of the output check. A failed reference settles the verdict, so nothing more runs."""
    if differences:  # a diagnosis and a candidate are likely to follow
        passes.float64(run.flags).expect_trace()
    verdict = _by_the_reference(passes, run, expected, bool(differences))
    if verdict.failed or verdict.unavailable or not expected.accuracies:
        return verdict
    examination = passes.examination(run.flags)
    verdict = by_the_operators(verdict, examination, expected)
    if not verdict.failed and "reference" in verdict.checks:
        verdict = by_the_compiled_code(replace(verdict, gap=gap_fault(passes, run, expected)), passes, run)
    if verdict.failed or not differences:
        return verdict
    is_sound = "reference" in verdict.checks and examination.modules is not None
    tie = _tie(passes, run, expected, differences, verdict.tie) if is_sound else None
    if tie and examination.modules and (fault := _coarser_decision(examination.modules, passes, expected)):
        return replace(verdict, module=fault)
    return replace(verdict, tie=tie)


def _coarser_decision(modules: ModuleErrors, passes: DeepPasses, expected: Expectation) -> ModuleFault | None:
    """A decision that a new cast has tipped is no tie. Another kind of device has other casts under autocast."""
    records = [each.record for each in (expected.golden, expected.baseline) if each]
    is_alike = any((each.key.backend == "cpu") == (passes.device.type == "cpu") for each in records)
    recorded = [each.decisions for each in expected.accuracies if each.decisions is not None]
    if not recorded or not (is_alike or expected.precision == "fp32"):
        return None
    return modules.coarser_decision(recorded, expected.golden.record.modules)


def unaccepted(faults: Sequence[OperatorFault], accuracies: Sequence[Accuracy]) -> OperatorFault | None:
    """The first fault that no golden was recorded with."""
    for fault in faults:
        known = (each.operators[fault.operator] for each in accuracies if fault.operator in each.operators)
        if all(fault.error.over(error) > _STILL_THE_SAME for error in known):
            return fault
    return None


def _by_the_reference(passes: DeepPasses, run: Run, expected: Expectation, differs: bool) -> DeepVerdict:
    """`differs` says that the output check has failed."""
    if expected.source is None:
        return DeepVerdict()
    float64 = passes.float64(run.flags)
    try:
        if is_far_from_its_golden(passes, run, expected):
            return DeepVerdict(unavailable={"reference": NEVER_THE_FUNCTION})
        found = check_reference(float64, expected)
    except Unavailable as error:
        return DeepVerdict(unavailable={"reference": str(error)})
    compare = functools.partial(reference_failures, slack=found.slack)
    if found.differences and not differs and is_of_other_dtypes(float64, expected, compare):
        return DeepVerdict(unavailable={"reference": NEVER_THE_FUNCTION})
    return DeepVerdict(("reference",), found.differences, tie=found.tie, slack=found.slack)


def by_the_operators(verdict: _Verdict, examination: Examination, expected: Expectation) -> _Verdict:
    """The modules are due only if they could be examined at a recording."""
    stopped = replace(verdict, unavailable=verdict.unavailable | {"operators": examination.gap or ""})
    if examination.operators is None:
        return stopped
    verdict = replace(verdict, checks=(*verdict.checks, "operators"), kernels=examination.kernels)
    if operator := unaccepted(examination.operators, expected.accuracies):
        return replace(verdict, operator=operator)
    if not (recorded := [accuracy for accuracy in expected.accuracies if accuracy.unit is not None]):
        return verdict
    if examination.modules is None:
        return stopped
    return replace(verdict, module=examination.modules.first_fault(recorded, expected.golden.record.modules))


def by_the_compiled_code(verdict: _Verdict, passes: DeepPasses, run: Run) -> _Verdict:
    """In float32 the output check sees compiled code sharply by itself."""
    runner, modules = passes.runner, passes.examination(run.flags).modules
    unit = modules.limits(run.flags.precision)[0] if modules else 0
    if not runner.reach.is_compiled or runner.draws or not unit:
        return verdict
    fault, seen = in_own_dtypes(passes, run)
    verdict = replace(verdict, kernels=verdict.kernels | {"the compiled model": seen})
    try:
        return replace(verdict, compiled=fault or in_float32(passes, run))
    except Unavailable as error:
        why: dict[Check, str] = {"operators": f"a float32 copy of the compiled model does not run ({error})"}
        return verdict if "blunt" in runner.options.allow else replace(verdict, unavailable=verdict.unavailable | why)


def _tie(
    passes: DeepPasses, run: Run, expected: Expectation, differences: Sequence[Difference], in_reference: str | None
) -> str | None:
    """The decision that explains a failed output check: with this run's decisions, float64 gives this run's result."""
    golden, precision = expected.golden, expected.precision
    if not may_be_a_tie(run.outputs, golden, precision, differences):
        return None
    replayed = passes.replayed(run.flags)
    paths = {record.path for record in golden.record.outputs}
    if replayed is None or as_recorded(replayed.outputs, golden).by_path.keys() != paths:
        return None
    if failures(run.outputs, with_values(golden, replayed.outputs), precision, check_dtypes=False):
        return None
    return replayed.tipped or in_reference or tipped_in(golden)
