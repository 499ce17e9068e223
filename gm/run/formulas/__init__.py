"""Plain float64 code for those of torch's operators that have no float64 kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gm.run.formulas import attention, optimizers, products
from gm.run.formulas.pieces import Widen, piece_of
from gm.run.operators import Call

__all__ = ["formula_of", "piece_of"]

# A formula gives the operator's first results. None stands for one that only the kernel knows, such as a seed.
Formula = Callable[[Call, Widen], Any]


def formula_of(call: Call) -> Formula | None:
    if call.operator.is_attention:
        return attention.formula_of(call)
    return products.formula_of(call) or optimizers.formula_of(call)
