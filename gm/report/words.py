"""The phrases that stand for gm's terms in every report, so that a result explains itself."""

from __future__ import annotations

from collections.abc import Iterable

from gm.errors import Waiver
from gm.key import Precision
from gm.result import Obstacle, Result
from gm.schema import Cause, Phase
from gm.variant import AGAINST_ITSELF

DIVERGENT = "divergent: differs from the baseline on purpose"
# Each phrase starts with the word that JSON, `allow=` and the manual use, so that a search for it finds all of them.
CAUSES: dict[Cause | Waiver | Obstacle, str] = {
    "structure": "structure of the result changed",
    "weights": "weights changed",
    "inputs": "inputs changed",
    "stateful": "stateful forward pass",
    "random": "random numbers drawn",
    "nondeterministic": "nondeterministic result",
    "precision": "precision changed",
    "backend": "backend or kernel at fault",
    "model": "model changed",
    "form": "form disagrees",
    "inconclusive": "inconclusive (a check could not be made)",
    "unknown": "unknown cause of a difference",
    "nonfinite": "nonfinite values (NaN or inf)",
    "vacuous": "vacuous check (wrong values would pass)",
    "unstable": "unstable under rounding",
    "blunt": "blunt check (a large change could pass)",
    "stale": "stale candidate (the goldens have changed since)",
    "conflict": "conflict between results of one environment",
}
_WITHOUT_A_GOLDEN: dict[Cause, str] = {  # where two computations are compared, nothing has "changed"
    "structure": "structure of the result differs",
    "weights": "weights differ",
    "inputs": "inputs differ",
    "model": "model computes something else",
}
_PHASES: dict[Phase, str] = {"forward": "forward pass", "backward": "backward pass", "update": "update"}


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def variant_of(result: Result) -> str:
    """How the model was run, such as `bf16 autocast, compile`."""
    parts = [_precision(result.precision), result.weights and f"{result.weights} weights", result.form]
    return ", ".join(filter(None, parts))


def place(step: int | None, phase: Phase | None, where: str | None) -> str:
    """Such as `step 3, update, head.weight`."""
    return ", ".join(filter(None, [None if step is None else f"step {step}", phase and _PHASES[phase], where]))


def cause_in(cause: Cause | Waiver | Obstacle, places: Iterable[str | None]) -> str:
    """Such as `model changed, in norm`."""
    where = ", ".join(filter(None, places))
    return CAUSES.get(cause, cause) + f", in {where}" * bool(where)


def cause_without_golden(cause: Cause, where: str) -> str:
    return _WITHOUT_A_GOLDEN.get(cause, CAUSES[cause]) + f", in {where}" * bool(where)


def golden_of(result: Result) -> str:
    """Which golden a result was checked against."""
    key = result.golden_key
    if result.match == "exact" or key is None:
        which = "this environment's golden" if result.match == "exact" else "the golden"
    elif key.is_imported:
        which = "the imported golden"
    else:
        which = f"the golden from {key.environment if key.precision == result.precision else key}"
    return which + f" ({DIVERGENT})" * result.divergent


def agreement(result: Result) -> str:
    return "agrees with itself" if result.form in AGAINST_ITSELF else f"agrees with {golden_of(result)}"


def is_from_elsewhere(result: Result) -> bool:
    """Whether it was checked against the golden of another environment, and not just of another precision."""
    here, there = result.key, result.golden_key
    is_same = here is not None and there is not None and here.environment == there.environment
    return result.match == "fallback" and not is_same and result.form not in AGAINST_ITSELF


def _precision(precision: Precision | None) -> str | None:
    """fp32 switches nothing on, and would be taken for the dtype."""
    if precision in ("fp16", "bf16"):
        return f"{precision} autocast"
    return None if precision == "fp32" else precision
