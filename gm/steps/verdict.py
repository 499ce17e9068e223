"""What the checks of a run conclude. Its values drift apart in any float32, so they alone neither fail nor pass it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from gm.compare.differences import failures, is_identical
from gm.compare.expectation import Expectation
from gm.compare.outputs import SCORES, Outputs, with_values
from gm.deep.outdated import NEVER_THE_FUNCTION, is_of_other_dtypes
from gm.deep.reference import reference_for
from gm.deep.verdict import DeepVerdict, by_the_operators
from gm.names import step_of
from gm.result import Difference
from gm.run.blame import Unavailable
from gm.run.runner import Run
from gm.run.steps.prints import StepOutputs
from gm.run.steps.progress import FirstSteps
from gm.schema import Golden, Phase
from gm.steps.course import Stray, first_stray
from gm.steps.passes import COMPARED_STEPS, StepExamination, StepFloat64, StepPasses, prints_of
from gm.steps.reference import Departure, check_steps, compare_steps


@dataclass(frozen=True)
class RoundingFault:
    """The real run goes wrong where float64 does not."""

    step: int
    phase: Phase
    where: str | None
    problem: str


@dataclass(frozen=True)
class StepVerdict(DeepVerdict):
    departure: Departure | None = None
    rounding: RoundingFault | None = None
    drifts: bool = False  # the output check has failed by rounding alone

    @property
    def failed(self) -> bool:
        return super().failed or self.rounding is not None

    @property
    def excuses(self) -> bool:
        return self.drifts

    def shown(self, differences: Sequence[Difference]) -> Sequence[Difference]:
        """The real values are listed only if drift cannot be what moved them."""
        return differences if not may_be_drift(differences) else self.differences or differences

    @property
    def moment(self) -> tuple[int, Phase] | None:
        """The step and the phase of the failure."""
        if self.departure:
            return self.departure.step, self.departure.column.phase if self.departure.column else "forward"
        if self.rounding:
            return self.rounding.step, self.rounding.phase
        return self.operator.call.moment if self.operator else (0, "forward") if self.module else None


def is_unchanged(outputs: Outputs, golden: Golden) -> bool:
    """Whether all that a run yields, and all its gradients and weights, are bit for bit the golden's."""
    steps = golden.record.steps
    return steps is not None and steps.digest == prints_of(outputs).digest and is_identical(outputs, golden)


def is_settled(outputs: Outputs, expected: Expectation) -> bool:
    """Equal bits settle a run only in float32: rounding to 16 bits, or to an integer, erases a small change."""
    record, reference = expected.golden.record, expected.reference
    has_scores = reference is not None and any(each.path.endswith(SCORES) for each in reference.record.outputs)
    is_coarse = expected.precision != "fp32" or record.rounds_itself or has_scores
    return (reference is None or not is_coarse) and is_unchanged(outputs, expected.golden)


def check_run(passes: StepPasses, run: Run, expected: Expectation, differences: Sequence[Difference]) -> StepVerdict:
    """`differences` are those of the output check."""
    verdict = _by_the_reference(passes.float64(run.flags), expected)
    if verdict.failed or verdict.unavailable:
        return verdict
    if expected.accuracies:
        examination = passes.examination(run.flags)
        assert isinstance(examination, StepExamination)
        verdict = by_the_operators(verdict, examination, expected)
        verdict = verdict if verdict.failed else replace(verdict, rounding=_lost_accuracy(examination, expected))
    if not verdict.failed and "nonfinite" not in passes.runner.options.allow:
        verdict = replace(verdict, rounding=_overflow(run.outputs))
    is_sound = not verdict.failed and not verdict.unavailable and {"reference", "operators"} <= set(verdict.checks)
    if not is_sound or not may_be_drift(differences) or is_unchanged(run.outputs, expected.golden):
        return verdict
    if stray := first_stray(passes, run.flags):  # also if what the run yields does not show it
        return replace(verdict, rounding=_as_fault(stray))
    return replace(verdict, drifts=bool(differences) and _starts_as_examined(passes, run, expected))


def may_be_drift(differences: Sequence[Difference]) -> bool:
    """Drift explains neither another structure, nor a difference that the user's own tolerance rules out."""
    return not any(each.kind == "structure" or each.source == "user" for each in differences)


def blind_spots(outputs: Outputs, expected: Expectation, deep: DeepVerdict | None) -> list[str]:
    """Warnings of what a run's check has not looked at."""
    if not isinstance(outputs, StepOutputs):
        return []
    steps = expected.reference.record.steps if expected.reference else None
    has_run = "reference" in deep.checks if deep else is_unchanged(outputs, expected.golden)
    if (steps is None or not has_run) and outputs.prints.of_kind("update").any():
        return ["Without a run in float64, only what the run yields is checked, and not its gradients and weights."]
    if steps and steps.lost_at:
        return [
            f"From step {steps.lost_at} on, the last bits of the weights decide this run even in float64, so those "
            "steps are not checked. End it sooner, or lower its learning rate."
        ]
    return []


def _by_the_reference(float64: StepFloat64, expected: Expectation) -> StepVerdict:
    if expected.reference is None:
        return StepVerdict()
    try:
        found = check_steps(float64, reference_for(float64, expected))
    except Unavailable as error:
        return StepVerdict(unavailable={"reference": str(error)})
    if found.differences and is_of_other_dtypes(
        float64, expected, lambda outputs, stored: compare_steps(outputs, stored, found.slack).differences
    ):
        return StepVerdict(unavailable={"reference": NEVER_THE_FUNCTION})
    return StepVerdict(("reference",), found.differences, tie=found.tie, slack=found.slack, departure=found.departure)


def _lost_accuracy(examination: StepExamination, expected: Expectation) -> RoundingFault | None:
    for phase, error in examination.phases.items():
        limits = [accuracy.phases[phase] for accuracy in expected.accuracies if phase in accuracy.phases]
        if limits and error > max(limits):
            what = "gradients" if phase == "backward" else "updates"
            problem = f"The first {what} have lost accuracy: they are {error:.2g} of their size from float64"
            return RoundingFault(
                0, phase, None, f"{problem} (limit {max(limits):.2g}). Look for a new cast to fewer bits."
            )
    return None


def _as_fault(stray: Stray) -> RoundingFault:
    what = "gradients" if stray.phase == "backward" else "updates"
    problem = (
        f"The run is right in float64, but its real {what} of step {stray.step} are off by {stray.share:.0%} "
        f"(limit {stray.limit:.0%}). Look at what only the real run does: a GradScaler, or values that 16 bits "
        "cannot hold."
    )
    return RoundingFault(stray.step, stray.phase, None, problem)


def _overflow(outputs: Outputs) -> RoundingFault | None:
    found: list[tuple[int, Phase, str]] = [
        (step_of(each.path) or 0, "forward", each.path)
        for each in outputs
        if not each.comparator.is_finite(each.fields)
    ]
    if weight := prints_of(outputs).first_not_finite():
        found.append((weight[0], "update", weight[1]))
    if not found:
        return None
    step, phase, where = min(found, key=lambda each: each[0])
    return RoundingFault(step, phase, where, f"{where} holds NaN or infinity, and does not in float64.")


def _starts_as_examined(passes: StepPasses, run: Run, expected: Expectation) -> bool:
    """The deep checks run eagerly, so they speak for a compiled run only if that starts as the eager one does."""
    eager = passes.runner.again(run.flags, device=passes.device, within=[FirstSteps(COMPARED_STEPS)])
    specs = {output.path: output.comparator.spec for output in run.outputs}
    shared = Outputs(eager.layout, {o.path: o for o in eager if specs.get(o.path) == o.comparator.spec})
    own = Outputs(eager.layout, {path: run.outputs.by_path[path] for path in shared.by_path})
    record = msgspec.structs.replace(expected.golden.record, reference=None)
    return not failures(own, with_values(Golden(record, {}), shared), expected.precision, check_dtypes=False)
