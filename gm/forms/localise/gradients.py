"""The parameter at which a form's gradients start to differ, where its outputs agree."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor

from gm.compare.outputs import Outputs
from gm.result import Difference
from gm.tensors.kinds import widened

_SAME_DIRECTION = 1e-2  # of a gradient's norm: above the noise of 16 bits, far below what another batch changes


def first_gradient(
    differences: Sequence[Difference], outputs: Outputs, eager: Outputs, owners: Mapping[str, str | None], ranks: int
) -> tuple[str, str]:
    """Its name, and a sentence on it. `owners` has each parameter's module. The last is reached first."""
    failing = {difference.path: difference.site.name for difference in differences}
    paths = [output.path for output in eager if output.path in failing] or sorted(failing)
    of_parameters = [path for path in paths if failing[path] in owners] or paths
    path = next(path for path in of_parameters if owners.get(failing[path]) == owners.get(failing[of_parameters[-1]]))
    name = failing[path]
    words = f"The outputs agree, and the first gradient of the backward pass that differs is that of {name}."
    if path not in outputs.by_path or path not in eager.by_path:
        return name, words
    factor = _factor(outputs.by_path[path].fields.get(""), eager.by_path[path].fields.get(""))
    if factor is None or abs(factor - 1) < _SAME_DIRECTION:
        return name, words
    hint = ", as if summed over the ranks and not averaged" * (ranks > 1 and abs(factor / ranks - 1) < _SAME_DIRECTION)
    return name, f"{words} It is {factor:.3g} times the eager one{hint}."


def _factor(actual: object, expected: object) -> float | None:
    if not isinstance(actual, Tensor) or not isinstance(expected, Tensor) or actual.shape != expected.shape:
        return None
    if actual.is_complex() or not expected.any():
        return None
    now, before = widened(actual).flatten(), widened(expected).flatten()
    factor = float(now @ before / (before @ before))
    return factor if (now - factor * before).norm() <= _SAME_DIRECTION * now.norm() else None
