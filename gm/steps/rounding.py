"""The rounding error of a run's first gradients and updates.

float64 erases a cast, and a run's drift is no alarm. So this alone shows a backward pass or an optimizer that has lost
accuracy.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from gm.run.steps.prints import Prints, size_of
from gm.schema import ColumnKind, Phase

_GROWTH = 8  # four projections measure an error within a factor of 3, on each of two machines
_FLOAT32_FLOOR = 1e-4  # cuDNN's filter gradients and recurrent layers reach 1e-5, and one cast to float16 gives 2e-4
_COARSE_FLOOR = 16  # roundings: the gradients of healthy models are off by 1 to 5
_QUANTILE = 0.25  # Adam turns a gradient that is zero but for rounding into a whole step, so many updates say nothing


def rounding_errors(real: Prints, exact: Prints) -> dict[Phase, float]:
    """As shares of what float64 gives with the same decisions. Empty for a run that does not train."""
    found: dict[Phase, float] = {}
    if real.is_scaled:  # its first gradients overflow by design
        return found
    error, size = _errors(real, exact, "gradient")
    if size[0].any():
        found["backward"] = float(error[0].norm() / size[0].norm())
    error, size = _errors(real, exact, "update")
    shares = [(own / whole)[whole > 0] for own, whole in zip(error, size, strict=True) if whole.any()]
    if shares and found:
        found["update"] = max(float(share.quantile(_QUANTILE, interpolation="lower")) for share in shares)
    return found


def rounding_limits(errors: Mapping[Phase, float], unit: float) -> dict[Phase, float]:
    """`unit` is that of the coarsest rounding, or 0 for float32. In 16 bits the sign of an update can be luck."""
    floor = _COARSE_FLOOR * unit or _FLOAT32_FLOOR
    judged = {phase: error for phase, error in errors.items() if phase == "backward" or not unit}
    return {phase: float(f"{max(floor, _GROWTH * error):.2g}") for phase, error in judged.items()}


def _errors(real: Prints, exact: Prints, kind: ColumnKind) -> tuple[Tensor, Tensor]:
    """[step, parameter], over the parameters that have a gradient."""
    trained = {column.name for column in exact.columns if column.kind == "gradient"}
    places = {column: at for at, column in enumerate(real.columns)}
    columns = [c for c in exact.columns if c.kind == kind and c.round == 0 and c.name in trained and c in places]
    wanted, steps = set(columns), min(len(real.values), len(exact.values))
    ours = real.values[:steps, [places[column] for column in columns]]
    theirs = exact.values[:steps, torch.tensor([column in wanted for column in exact.columns], dtype=torch.bool)]
    return size_of(ours - theirs), size_of(theirs)
