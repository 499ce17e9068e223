"""`nondeterministic`: seeded repeats differ by more than the limit."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from gm.compare.differences import distances
from gm.compare.outputs import Outputs
from gm.compare.recorded import with_values
from gm.diagnosis.investigation import Explanation, Investigation, experiment_of
from gm.diagnosis.localise import first_divergence
from gm.environment.flags import STRICT, Flags
from gm.errors import Refusal
from gm.judge.passes import Passes
from gm.measure.repeats import repeated, require_repeatable
from gm.result import Experiment
from gm.run.blame import Unavailable
from gm.run.operators import Call
from gm.run.runner import Runner
from gm.run.stream import Interceptor, Proceed
from gm.run.trace.calls import Trace

_REPEATS = 2  # two atomic sums over a thousand elements have never been seen to agree twice by chance
_CUBLAS_VARIABLE = "CUBLAS_WORKSPACE_CONFIG"


def find(investigation: Investigation) -> Explanation | None:
    repeat = _repeat(investigation)
    if repeat.outcome != "fail":
        return None
    operator, module = _culprit(investigation.runner, investigation.run.flags)
    place = " in ".join(filter(None, [operator, module]))
    by = f" by {repeat.error:.2g}" if repeat.error else ""
    first = f", first at {place}" if place else ""
    summary = f"Two runs from the same state and seed differ{by}{first}. {_cure(investigation)}"
    return Explanation("nondeterministic", operator or module, summary.strip())


def without_a_golden(passes: Passes, outputs: Outputs) -> Explanation | None:
    """For a pass at strict fp32 that a limit is about to be measured around, which would take this for noise."""
    rounding = passes.runner.parts.short_precision() or "fp32"
    try:
        require_repeatable(passes, STRICT, outputs, [repeated(passes, STRICT)], rounding)
    except Refusal as error:
        operator, module = _culprit(passes.runner, STRICT)
        return Explanation("nondeterministic", operator or module or error.where, str(error))
    return None


@contextlib.contextmanager
def deterministic_algorithms() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def _repeat(investigation: Investigation) -> Experiment:
    first, found = with_values(investigation.golden, investigation.run.outputs), Experiment("repeat", "pass")
    for _ in range(_REPEATS):
        try:
            again = investigation.runner.again(investigation.run.flags, compiled=True)
        except Unavailable as error:
            return investigation.note(Experiment("repeat", "unavailable", str(error)))
        found = experiment_of("repeat", distances(again, first, investigation.key.precision, check_dtypes=False))
        if found.outcome == "fail":
            break
    return investigation.note(found, "repeat")


def _culprit(runner: Runner, flags: Flags) -> tuple[str | None, str | None]:
    twice = _Twice()
    with contextlib.suppress(Unavailable):  # the cause stands without the place
        runner.again(flags, within=[twice])
        if twice.culprit is None:
            first, second = (Trace.take(runner.parts, lambda h: runner.again(flags, within=h)) for _ in "12")
            return None, runner.parts.label(
                first_divergence(first, second.with_noise([second]), rounds_itself=False).module
            )
    return (twice.culprit[0], runner.parts.label(twice.culprit[1])) if twice.culprit else (None, None)


def _cure(investigation: Investigation) -> str:
    name, runner = "deterministic algorithms", investigation.runner
    try:
        with deterministic_algorithms():
            first, second = (runner.again(investigation.run.flags) for _ in "12")
    except Unavailable as error:
        if _CUBLAS_VARIABLE in str(error.__cause__):
            return _cure_with_cublas(investigation, name)
        investigation.note(Experiment(name, "unavailable", str(error)))
        return "torch has no deterministic algorithm for it." if "deterministic" in str(error.__cause__) else ""
    found = investigation.note(
        experiment_of(
            name,
            distances(
                second, with_values(investigation.golden, first), investigation.key.precision, check_dtypes=False
            ),
        )
    )
    return f"torch.use_deterministic_algorithms(True) {'cures' if found.outcome == 'pass' else 'does not cure'} it."


def _cure_with_cublas(investigation: Investigation, name: str) -> str:
    """cuBLAS reads its variable when the process starts, so only another process can tell."""
    cured = investigation.in_subprocess() if investigation.in_subprocess else None
    setting = f"torch.use_deterministic_algorithms(True) with {_CUBLAS_VARIABLE}=:4096:8"
    if cured is None:
        investigation.note(Experiment(name, "unavailable", f"needs {_CUBLAS_VARIABLE}"))
        return f"Try {setting}."
    investigation.note(Experiment(name, "pass" if cured else "fail", "in a subprocess"))
    return f"{setting} {'cures' if cured else 'does not cure'} it."


class _Twice(Interceptor):
    """Runs each operator a second time on copies of its arguments, until one gives two results."""

    def __init__(self) -> None:
        self.culprit: tuple[str, str | None] | None = None  # the operator and its module

    def operator(self, call: Call, proceed: Proceed) -> Any:
        if self.culprit or call.operator.kind in ("view", "random", "blank"):
            return proceed(call)
        copy = call.with_copies_to_write()
        other, result = copy.run(), proceed(call)
        pairs = zip(call.results_of(result), copy.results_of(other), strict=True)
        if any(a.shape != b.shape or not bool(((a == b) | ((a != a) & (b != b))).all()) for a, b in pairs):
            self.culprit = call.operator.label, call.module
        return result
