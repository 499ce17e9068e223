"""The gap between the real pass and its exact result, which is a measurement of the golden.

Twins skip all rounding to 16 or 32 bits. So a new cast in a run, and a change in code that rounds on purpose, show only
here.

An output that is further from its reference than rounding explains, as when code adds and subtracts a huge constant,
has to stay within a factor of 3 of the golden's distance. A run's gaps are measured from each step's own values, so
drift does not widen them. `gm.limits` has the rule for each phase.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch import Tensor

from gm.compare.comparators.base import tensors_of
from gm.compare.differences import metrics_of
from gm.compare.expectation import Expectation
from gm.compare.outputs import Outputs, stored_outputs
from gm.judge.errors import FEW, error_at_most, is_judged
from gm.judge.faults import Fault
from gm.judge.modules import OUTSIDE
from gm.judge.passes import Passes
from gm.judge.shadow import SKIPPED, Gap, owner_of
from gm.judge.ties import tipped_in
from gm.limits import COARSE_GAP, FINE_GAP, GRADIENTS, SENSITIVE, STATE, WEIGHT, Rule
from gm.run.runner import RealPass
from gm.schema import Accuracy, Phase
from gm.tensors.masks import MASK, mask_levels

_RULES: dict[Phase, Rule] = {"forward": SENSITIVE.rms, "backward": GRADIENTS, "update": WEIGHT}
_SKIPS, _SPARE_SKIPS = 1.25, 2  # times as many, and so many more: another device may halve the scale once or twice more


def step_limits(found: Sequence[Gap], unit: float) -> tuple[dict[Phase, float], dict[Phase, dict[str, float]]]:
    """`phases` and `gaps` of an `Accuracy`. `unit` is that of the coarsest rounding. A weight has a unit of its own."""
    floors = {phase: rule.floor(0 if phase == "update" else unit) for phase, rule in _RULES.items()}
    wider: dict[Phase, dict[str, float]] = {}
    for gap in found:
        if (limit := _limit_for(gap)) > floors[gap.site.phase]:
            wider.setdefault(gap.site.phase, {})[owner_of(gap.site)] = float(f"{limit:.2g}")
    return {phase: float(f"{floor:.2g}") for phase, floor in floors.items()}, wider


def _limit_for(gap: Gap) -> float:
    """A 16-bit weight that is rounded from a master copy is one rounding off. The margin is for what adds up."""
    if gap.site.name == SKIPPED:
        return _SKIPS * gap.share + _SPARE_SKIPS
    rule = STATE if gap.site.role == "result" else _RULES[gap.site.phase]
    return gap.unit + rule.limit(gap.share - gap.unit, gap.unit)


def step_fault(found: Sequence[Gap], recorded: Sequence[Accuracy], then: Collection[str]) -> Fault | None:
    """The first gap that is over its limit in every recording. `then` are the modules and weights of those."""
    now = {owner_of(gap.site) for gap in found}
    for gap in found:
        phase, owner = gap.site.phase, owner_of(gap.site)
        wider = [item for each in recorded for item in each.gaps.get(phase, {}).items()]
        limits = [limit for name, limit in wider if name == owner]
        if gap.site.role == "result":  # state without a name
            limits += [STATE.floor() for each in recorded if "forward" in each.phases]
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
    rule = COARSE_GAP if golden.record.rounds_itself or precision != "fp32" else FINE_GAP
    recorded = gaps(stored_outputs(golden, metrics), stored_outputs(reference, metrics))
    for path, now in gaps(run.outputs, passes.float64(run.flags).run().outputs).items():
        low, high = sorted((now, recorded.get(path, now)))
        if high > rule.limit(low) and not run.outputs.by_path[path].tolerance:
            is_tied = tipped_in(golden) or passes.tipped(run.flags)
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
        if is_paired and (wide.is_complex() or not _has_masks(own, wide)) and wide.ne(0).any():
            found[output.path] = error_at_most(own, wide).rms
    return found


def _has_masks(own: Tensor, wide: Tensor) -> bool:
    least = wide.min()
    return not (least > MASK or (least > mask_levels(wide[None])[0] and own.min().isfinite()))
