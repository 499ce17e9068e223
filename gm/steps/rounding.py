"""The rounding error of a run's first gradients and updates.

float64 erases a cast, and a run's drift is no alarm. So this alone shows a backward pass or an optimizer that has lost
accuracy.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from gm.run.steps.prints import Prints, lined_up, size_of
from gm.schema import Column, ColumnKind, Phase

_GROWTH = 8  # four projections measure an error within a factor of 3, on each of two machines
_FLOAT32_FLOOR = 1e-4  # cuDNN's filter gradients and recurrent layers reach 1e-5, and one cast to float16 gives 2e-4
_COARSE_FLOOR = 16  # roundings: the gradients of healthy models are off by 1 to 5
_QUANTILE = 0.25  # Adam turns a gradient that is zero but for rounding into a whole step, so many updates say nothing


def rounding_errors(real: Prints, exact: Prints) -> dict[Phase, float]:
    """As shares of what float64 gives with the same decisions. Empty for a run that does not train."""
    if real.is_scaled or not exact.values[:1, exact.of_kind("gradient")].any():  # scaled gradients overflow by design
        return {}
    steps = len(real.values)
    found: dict[Phase, float] = {"backward": float(shares_off(real, exact, "gradient")[0])}
    if _trained(exact, "update"):
        found["update"] = float(shares_off(real, exact, "update")[:steps].max())
    return found


def rounding_limits(errors: Mapping[Phase, float], unit: float) -> dict[Phase, float]:
    """`unit` is that of the coarsest rounding, or 0 for float32. In 16 bits the sign of an update can be luck."""
    floor = _COARSE_FLOOR * unit or _FLOAT32_FLOOR
    judged = {phase: error for phase, error in errors.items() if phase == "backward" or not unit}
    return {phase: float(f"{max(floor, _GROWTH * error):.2g}") for phase, error in judged.items()}


def shares_off(run: Prints, exact: Prints, kind: ColumnKind) -> Tensor:
    """By step: how far a run's gradients or updates are from those of float64, as a share of their size."""
    columns = _trained(exact, kind)
    theirs = lined_up(exact, columns, len(exact.values))
    errors, sizes = size_of(lined_up(run, columns, len(theirs)) - theirs), size_of(theirs)
    if kind == "gradient" or not columns:
        return (errors.norm(dim=1) / sizes.norm(dim=1)).nan_to_num(0.0, 0.0)
    shares = (errors / sizes).masked_fill(sizes == 0, torch.nan)
    return shares.nanquantile(_QUANTILE, dim=1, interpolation="lower").nan_to_num(0.0)


def _trained(exact: Prints, kind: ColumnKind) -> list[Column]:
    """Of the first round, and of the parameters that have a gradient."""
    names = {column.name for column in exact.columns if column.kind == "gradient"}
    return [each for each in exact.columns if each.kind == kind and each.round == 0 and each.name in names]
