"""What the probes of a diagnosis share: the failed run, the goldens, and the experiments made so far."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from gm.compare.differences import distances
from gm.compare.expectation import Expectation
from gm.compare.outputs import Outputs
from gm.judge.passes import Passes
from gm.judge.reference import float64_for
from gm.judge.verdict import DeepVerdict
from gm.key import Key
from gm.result import Difference, Experiment, ExperimentKind, Layer
from gm.run.blame import Unavailable
from gm.run.float64 import Float64
from gm.run.runner import RealPass, Runner
from gm.schema import Cause, First, Golden, Phase


@dataclass(frozen=True)
class Explanation:
    cause: Cause
    where: str | None
    summary: str
    module: str | None = None
    switch: str | None = None
    operator: str | None = None
    other_draws: bool = False
    first: First | None = None
    phase: Phase | None = None  # if it is earlier than the one that fails


@dataclass(frozen=True)
class ModuleCall:
    module: str
    number: int  # among that module's calls, from 1
    count: int  # of those calls
    is_before: bool  # its input differs already

    def __str__(self) -> str:
        call = f"call {self.number} of {self.module}" if self.count > 1 else f"the call of {self.module}"
        return f"{'before' if self.is_before else 'in'} {call}"


@dataclass
class Investigation:
    passes: Passes
    run: RealPass
    key: Key
    expected: Expectation
    differences: list[Difference]  # of the output check
    strict: Golden | None  # the one that this device would be checked against at fp32
    on_cpu: Golden | None  # the one that the CPU would be; None if the model cannot run there
    deep: DeepVerdict | None = None
    same_machine: bool = False  # the golden's key and context are those of this run
    in_subprocess: Callable[[], bool | None] | None = None  # whether it repeats there, with cuBLAS set up for that
    probes: list[Experiment] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    is_traced_wholly: bool = False
    call: ModuleCall | None = None  # at which the trace first differs

    @property
    def runner(self) -> Runner:
        return self.passes.runner

    @property
    def float64(self) -> Float64:
        return float64_for(self.passes, self.run.flags, self.expected)

    @property
    def has_drifted(self) -> bool:
        """Whether the deep checks have failed a run, on whose real values no experiment then says anything."""
        return self.runner.is_run and self.deep is not None and self.deep.failed

    @property
    def golden(self) -> Golden:
        """The one that the run was checked against."""
        return self.expected.golden

    def owner_of(self, tensor: str) -> str | None:
        return self.runner.parts.label(self.runner.parts.owner_of(tensor))

    def attempt(
        self, name: str, run: Callable[[], Outputs], golden: Golden | None = None, kind: ExperimentKind = "run"
    ) -> Experiment:
        """Make one more pass and compare it: with another golden at fp32, or else just as the failed run was."""
        try:
            precision = "fp32" if golden else self.key.precision
            found = distances(run(), golden or self.golden, precision, check_dtypes=False)
        except Unavailable as error:
            return self.note(Experiment(name, "unavailable", str(error)), kind)
        return self.note(experiment_of(name, found), kind)

    def note(self, probe: Experiment, kind: ExperimentKind = "run") -> Experiment:
        self.probes.append(msgspec.structs.replace(probe, kind=kind))
        return probe


def experiment_of(name: str, found: list[Difference]) -> Experiment:
    """A probe's outcome is that of its worst output."""
    if not found:
        return Experiment(name, "pass")
    worst = found[0]
    detail = f"{worst.count} of {worst.total} rows unmatched" if worst.kind == "rows" else ""
    return Experiment(name, "fail" if worst.failed else "pass", detail, worst.error, worst.ratio)


def passes_clearly(probe: Experiment, failed: list[Difference]) -> bool:
    """A run that fails at 1.05 times the limit and passes at 0.95 shows no cure."""
    return probe.outcome == "pass" and (probe.ratio or 0.0) <= min(1.0, failed[0].ratio / 2)
