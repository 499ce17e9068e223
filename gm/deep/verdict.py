"""When the deep checks run, and what they conclude together with the output check."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from gm.compare.differences import failures, is_identical
from gm.compare.expectation import Expectation
from gm.compare.outputs import Outputs, with_values
from gm.compare.sharpness import sees
from gm.deep.modules import OUTSIDE, ModuleFault
from gm.deep.operators import OperatorFault
from gm.deep.passes import DeepPasses, Examination
from gm.deep.reference import check_reference, may_be_a_tie, reference_failures, tipped_in
from gm.result import BLUNT, Check, Difference
from gm.run.float64 import Unavailable
from gm.run.runner import Run
from gm.schema import Accuracy

_STILL_THE_SAME = 2  # an operator that was accepted as unsound may be this many times as far off


@dataclass(frozen=True)
class DeepVerdict:
    checks: tuple[Check, ...] = ()  # those that ran
    differences: list[Difference] = field(default_factory=list)  # from the reference
    operator: OperatorFault | None = None
    module: ModuleFault | None = None
    tie: str | None = None  # the place of the decision that explains why a result differs
    slack: float = 1.0  # of the reference's limit
    branching: tuple[str, ...] = ()  # modules with code that float64 does not run
    gaps: dict[Check, str] = field(default_factory=dict)  # why a check could not run, or not wholly

    @property
    def is_same_function(self) -> bool:
        return "reference" in self.checks and not self.differences

    @property
    def failed(self) -> bool:
        return bool(self.differences or self.operator or self.module)

    @property
    def excuses(self) -> bool:
        """Whether a failed output check is explained."""
        return self.tie is not None

    def shown(self, differences: Sequence[Difference]) -> Sequence[Difference]:
        """The output check's differences, or else the reference's."""
        return differences or self.differences


_Verdict = TypeVar("_Verdict", bound=DeepVerdict)


def needs_deep(outputs: Outputs, expected: Expectation, differences: Sequence[Difference]) -> bool:
    """Whether the output check fails, is blunt, or has passed a change that the reference's local limit would see."""
    reference = expected.reference
    if (reference is None and not expected.accuracies) or is_identical(outputs, expected.golden):
        return False
    if differences:
        return True
    seen = sees(expected.golden, expected.precision, outputs)
    if any(seen[output.path] > BLUNT and not output.tolerance for output in outputs):
        return True
    return reference is not None and bool(reference_failures(outputs, reference))


def check_deeply(passes: DeepPasses, run: Run, expected: Expectation, differences: Sequence[Difference]) -> DeepVerdict:
    """`differences` are those of the output check. A failed reference settles the verdict, so nothing more runs."""
    if differences:  # a diagnosis and a candidate are likely to follow
        passes.float64.expect_trace()
    verdict = _by_the_reference(passes, expected)
    if verdict.failed or not expected.accuracies:
        return verdict
    examination = passes.examination(run.flags)
    verdict = by_the_operators(verdict, examination, expected)
    if verdict.failed or not differences:
        return verdict
    is_sound = "reference" in verdict.checks and examination.modules is not None
    tie = _tie(passes, run, expected, differences, verdict.tie) if is_sound else None
    return replace(verdict, tie=tie)


def unaccepted(faults: Sequence[OperatorFault], accuracies: Sequence[Accuracy]) -> OperatorFault | None:
    """The first fault that no golden was recorded with."""
    for fault in faults:
        known = (each.operators[fault.operator] for each in accuracies if fault.operator in each.operators)
        if all(fault.error.over(error) > _STILL_THE_SAME for error in known):
            return fault
    return None


def _by_the_reference(passes: DeepPasses, expected: Expectation) -> DeepVerdict:
    if expected.source is None:
        return DeepVerdict()
    try:
        found = check_reference(passes.float64, expected.source, on_another_cpu=expected.on_another_cpu)
    except Unavailable as error:
        return DeepVerdict(gaps={"reference": str(error)})
    return DeepVerdict(("reference",), found.differences, tie=found.tie, slack=found.slack)


def by_the_operators(verdict: _Verdict, examination: Examination, expected: Expectation) -> _Verdict:
    if examination.operators is None:
        return replace(verdict, gaps=verdict.gaps | {"operators": examination.gap or ""})
    verdict = replace(verdict, checks=(*verdict.checks, "operators"))
    if operator := unaccepted(examination.operators, expected.accuracies):
        return replace(verdict, operator=operator)
    if examination.modules is None:
        is_said = "reference" not in verdict.checks
        return verdict if is_said else replace(verdict, gaps={"operators": examination.gap or ""})
    recorded = [accuracy for accuracy in expected.accuracies if accuracy.unit is not None]
    module = examination.modules.first_fault(recorded, expected.golden.record.modules) if recorded else None
    return replace(
        verdict,
        module=module,
        branching=tuple(sorted(name.removesuffix(OUTSIDE) for name in examination.modules.branching)),
    )


def _tie(
    passes: DeepPasses, run: Run, expected: Expectation, differences: Sequence[Difference], in_reference: str | None
) -> str | None:
    """The decision that explains a failed output check: with this run's decisions, float64 gives this run's result."""
    golden, precision = expected.golden, expected.precision
    if not may_be_a_tie(run.outputs, golden, precision, differences):
        return None
    replayed = passes.replayed(run.flags)
    if replayed is None or replayed.outputs.by_path.keys() != {record.path for record in golden.record.outputs}:
        return None
    if failures(run.outputs, with_values(golden, replayed.outputs), precision, check_dtypes=False):
        return None
    return replayed.tipped or in_reference or tipped_in(golden)
