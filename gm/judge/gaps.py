"""The gap between the real pass and its exact result, which is a measurement of the golden.

Twins skip all rounding to 16 or 32 bits. So a new cast in a run, and a change in code that rounds on purpose, show only
here.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from gm.compare.bounds import FINE_FACTOR
from gm.compare.comparators.base import tensors_of
from gm.compare.differences import metrics_of
from gm.compare.expectation import Expectation
from gm.compare.outputs import Outputs, stored_outputs
from gm.judge.errors import FEW, MASK, error_at_most, is_judged
from gm.judge.faults import Fault
from gm.judge.modules import OUTSIDE, floor_of
from gm.judge.passes import Passes
from gm.judge.shadow import SKIPPED, Gap, owner_of
from gm.judge.ties import tipped_in
from gm.run.runner import RealPass
from gm.schema import Accuracy, Phase

# Of the RMS. Rounding took the sweep's outputs at most 1.1% from float64 at tf32 and fp16, and 8.1% at bf16.
_NO_ROUNDING = {False: 0.01, True: 0.15}  # by whether the model computes with fewer bits than float32
_MARGIN = 3  # times: other kernels change a gap by a factor of 2 at most
# Times a step's recorded gap. That of a sensitive module varies by a factor of 4. A weight's sums many roundings.
_STEP_MARGINS: dict[Phase, int] = {"forward": 8, "backward": 8, "update": 4}
_ONE_MORE = 1.1  # roundings: weight decay and the step are two writes where a fused kernel makes one
_MORE_SKIPS = (
    1.25,
    2,
)  # times as many, and so many more: another device may need one or two more halvings of the scale
_FLOAT32_GRADIENTS = 1e-4  # cuDNN's filter gradients and recurrent layers reach 1e-5, and a cast to float16 2e-4
_COARSE_GRADIENTS = 16  # roundings: the gradients of healthy models are off by 1 to 5


def step_limits(found: Sequence[Gap], unit: float) -> tuple[dict[Phase, float], dict[Phase, dict[str, float]]]:
    """`phases` and `gaps` of an `Accuracy`. `unit` is that of the coarsest rounding, or 0 for float32."""
    backward = _COARSE_GRADIENTS * unit or _FLOAT32_GRADIENTS
    floors: dict[Phase, float] = {"forward": floor_of(unit).rms, "backward": backward, "update": 0.0}
    wider: dict[Phase, dict[str, float]] = {}
    for gap in found:
        if (limit := _limit_for(gap)) > floors[gap.site.phase]:
            wider.setdefault(gap.site.phase, {})[owner_of(gap.site)] = float(f"{limit:.2g}")
    return {phase: float(f"{floor:.2g}") for phase, floor in floors.items()}, wider


def _limit_for(gap: Gap) -> float:
    """A 16-bit weight that is rounded from a master copy is one rounding off. The margin is for what adds up."""
    if gap.site.name == SKIPPED:
        return _MORE_SKIPS[0] * gap.share + _MORE_SKIPS[1]
    margin = FINE_FACTOR if gap.site.role == "result" else _STEP_MARGINS[gap.site.phase]  # state may be one number
    return gap.unit + max(margin * (gap.share - gap.unit), _ONE_MORE * gap.unit)


def step_fault(found: Sequence[Gap], recorded: Sequence[Accuracy], then: Collection[str]) -> Fault | None:
    """The first gap that is over its limit in every recording. `then` are the modules and weights of those."""
    now = {owner_of(gap.site) for gap in found}
    for gap in found:
        phase, owner = gap.site.phase, owner_of(gap.site)
        wider = [item for each in recorded for item in each.gaps.get(phase, {}).items()]
        limits = [limit for name, limit in wider if name == owner]
        if gap.site.role == "result":  # state without a name
            limits += [floor_of(0).rms for each in recorded if "forward" in each.phases]
        elif owner != SKIPPED:
            is_new = owner not in (*then, OUTSIDE, "")
            moved = (limit for name, limit in wider if name in then and (is_new or name not in now))  # with their code
            limits += [*moved, *(each.phases[phase] for each in recorded if phase in each.phases)]
            limits += [limit for name, limit in wider if is_new and name == OUTSIDE]
        if limits and gap.share > max(limits):
            return Fault.by_rms("step", gap.site, gap.share, max(limits))
    return None


def result_fault(passes: Passes, run: RealPass, expected: Expectation) -> Fault | None:
    """The first output whose gap rounding does not explain, now or in the golden, and is not about what it was."""
    golden, reference, metrics = expected.golden, expected.reference, metrics_of(run.outputs)
    precision = golden.record.key.precision
    if reference is None or precision != expected.precision or "blunt" in passes.runner.options.allow:
        return None
    least = _NO_ROUNDING[golden.record.rounds_itself or precision != "fp32"]
    recorded = gaps(stored_outputs(golden, metrics), stored_outputs(reference, metrics))
    for path, now in gaps(run.outputs, passes.float64(run.flags).run().outputs).items():
        low, high = sorted((now, recorded.get(path, now)))
        if high > max(least, _MARGIN * low) and not run.outputs.by_path[path].tolerance:
            replayed = passes.replayed(run.flags)
            is_tied = tipped_in(golden) or (replayed and replayed.tipped)
            return None if is_tied else Fault.by_rms("gap", run.outputs.by_path[path].site, now, recorded[path], path)
    return None


def gaps(real: Outputs, exact: Outputs) -> dict[str, float]:
    """By path, the RMS of the difference as a share of the exact RMS. Outputs that hold masks are left out."""
    found = {}
    for output in real:
        own = tensors_of(output.fields).get("")
        wide = tensors_of(exact.by_path[output.path].fields).get("") if output.path in exact.by_path else None
        if own is None or wide is None or output.is_beside or output.comparator.kind != "elementwise":
            continue
        is_paired = is_judged(own) and own.shape == wide.shape and own.numel() >= FEW
        if is_paired and (wide.is_complex() or wide.min() > MASK) and wide.any():
            found[output.path] = float(error_at_most(own, wide)[0])
    return found
