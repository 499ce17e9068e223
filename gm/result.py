"""What a check returns. These values are also the JSON that `--json` prints."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

import msgspec

from gm.choice import Choice
from gm.errors import Waiver
from gm.fallback import Match
from gm.key import Key, Precision
from gm.schema import RESULT, Cause, First, Phase, Site, Value

Status = Literal["pass", "fail", "missing", "error", "written", "unchanged", "pending", "refused", "unsupported"]
Needs = Literal["reason", "choice"]
Obstacle = Literal["stale", "conflict"]  # why accept refuses a candidate
Unchecked = Literal["no case", "no check", "skipped"]  # why a golden that could be checked here was not
ExperimentKind = Literal["run", "fingerprint", "repeat", "switch"]
Check = Literal["output", "reference", "operators"]
BLUNT = 1e-3  # a check is blunt if a whole row, column or channel could change by this share and pass
TOO_BLUNT = 0.01  # a check that passes a change of this share is not recorded
UNBOUNDED = 1e300  # stands for an infinite error or ratio, which JSON cannot hold


class Difference(Value, frozen=True, kw_only=True):
    """How far one output is from the golden. It fails if `ratio`, its error as a multiple of the limit, is over 1."""

    path: str
    kind: Literal["structure", "values", "rows", "choice", "distance"]
    ratio: float
    detail: str = ""
    count: int = 0  # elements or rows over the limit
    total: int = 0
    index: tuple[int, ...] | None = None  # of the worst element
    actual: str | None = None
    expected: str | None = None
    error: float | None = None
    limit: float | None = None
    source: str = "measured"  # whose limit: measured, default, user or budget
    check: Check = "output"
    site: Site = RESULT

    @property
    def failed(self) -> bool:
        return self.ratio > 1


class Experiment(Value, frozen=True):
    """One experiment of a diagnosis. `pass` means that it agreed with what it was compared to."""

    name: str
    outcome: Literal["pass", "fail", "unavailable"]
    detail: str = ""
    error: float | None = None
    ratio: float | None = None
    kind: ExperimentKind = "run"


class Layer(Value, frozen=True):
    """One module call's distance from the stored trace: relative to its size, and as a multiple of its limit."""

    module: str
    type: str
    drift: float
    ratio: float
    share: float | None = None  # of a lossy form's squared error


class Diagnosis(Value, frozen=True, kw_only=True):
    """Why an output differs. `cause` is None if it does not."""

    cause: Cause | None
    where: str | None = None
    summary: str
    probes: tuple[Experiment, ...] = ()
    layers: tuple[Layer, ...] = ()
    passes: int = 0  # forward passes spent
    module: str | None = None  # the parts of `where`, and the operator at fault
    module_class: str | None = None
    switch: str | None = None
    operator: str | None = None
    other_draws: bool = False  # the model may draw, but not as the golden has
    mask: str | None = None  # the input that marks every failing position with 0
    ranks: tuple[int, ...] = ()  # those that are off, where the ranks of a form differ among themselves
    step: int | None = None  # of a run: the first that differs, and the part of it
    phase: Phase | None = None
    first: First | None = None  # and what that starts with
    step_ratios: tuple[float, ...] = ()  # of a script's form, which leaves no candidate: as in `Plots`
    source: str | None = None  # as `file:line`
    expected_where: str | None = None  # the same place in what it was compared with
    expected_source: str | None = None
    agreed_where: str | None = None  # the last place before it whose values both sides have
    agreed_source: str | None = None
    variation: str | None = None  # what gm changed to expose the fault


class Result(msgspec.Struct, frozen=True, kw_only=True):
    """What happened to one case at one precision, in one form."""

    case: str
    precision: Precision | None
    form: str | None = None  # None is eager
    status: Status
    match: Match | None = None
    golden: str | None = None
    cause: Cause | Waiver | Obstacle | None = None
    where: str | None = None
    message: str | None = None
    problem: str | None = None  # for an error: what went wrong, where that is not how `message` starts
    test: str | None = None
    key: Key | None = None
    golden_key: Key | None = None
    divergent: bool = False
    environment: tuple[str, ...] = ()  # how it differs from the golden's
    differences: tuple[Difference, ...] = ()
    diagnosis: Diagnosis | None = None
    needs: Needs | None = None  # what keeps a candidate pending
    open_choice: Choice | None = None  # the one choice left to record it with, if the other is ruled out
    default_choice: Choice | None = None  # for a failure: what a recording takes if it is given no choice
    candidates: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    lane: str | None = None
    checks: tuple[Check, ...] = ()  # those that ran
    sees: float | None = None  # the smallest relative change that would have failed
    operator: str | None = None  # the one at fault
    weights: Precision | None = None  # if the model's weights are 16-bit
    step: int | None = None  # of a run: the first that differs, and the part of it
    phase: Phase | None = None
    source: str | None = None  # these four are as in the diagnosis
    expected_where: str | None = None
    expected_source: str | None = None
    variation: str | None = None
    renamed_from: str | None = None  # for `missing`: a case that nothing checks any more, whose golden this passes
    unchecked: Unchecked | None = None
    stood_in: tuple[str, ...] = ()  # kernels that could not run, and whose formulas ran in their place
    recordable: bool = True  # False for a failure whose result gm would refuse to record

    @property
    def failed(self) -> bool:
        return self.status in ("fail", "missing", "error", "refused") or self.needs is not None

    @property
    def in_one_line(self) -> str:
        return (self.problem or self.message or "").strip().partition("\n")[0]

    def strictly(self) -> Result:
        """The result under `--strict`, where a golden that was left unchecked fails."""
        return msgspec.structs.replace(self, status="fail") if self.unchecked else self

    def reworded(self, change: Callable[[str], str]) -> Result:
        message, problem = (text and change(text) for text in (self.message, self.problem))
        return msgspec.structs.replace(
            self, message=message, problem=problem, warnings=tuple(map(change, self.warnings))
        )

    def warned(self, *warnings: str) -> Result:
        return msgspec.structs.replace(self, warnings=tuple(dict.fromkeys((*self.warnings, *warnings))))


class ErrorText(Value, frozen=True):
    """The `message` and the `problem` of an error's result."""

    message: str
    problem: str | None = None

    def result(self, case: str, precision: Precision | None = None, test: str | None = None) -> Result:
        return Result(
            case=case, test=test, precision=precision, status="error", message=self.message, problem=self.problem
        )


def not_checked(case: str, test: str | None, why: Unchecked | None, message: str) -> Result:
    """The result of a golden that no check reached. `why` is None if none could have here."""
    return Result(case=case, test=test, precision=None, status="unsupported", message=message, unchecked=why)


def exit_code(results: Sequence[Result]) -> int:
    """0 fine; 1 a check failed or a recording was refused; 2 nothing was checked."""
    if any(result.failed for result in results):
        return 1
    return 0 if any(result.status != "unsupported" for result in results) else 2
