"""Arguments whose default depends on the dtype. Left out of a float64 call, they would make it another function."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gm.run.operators import Call


def with_own_defaults(call: Call) -> Call:
    """The same call, with each such argument spelled out."""
    defaults = _DEFAULTS.get(call.operator.name)
    if defaults is None or not (call.args[0].is_floating_point() or call.args[0].is_complex()):
        return call
    given = dict(zip(call.operator.parameters, call.args, strict=False)) | call.kwargs
    spelled = given | {name: value for name, value in defaults(call).items() if given.get(name) is None}
    first = next(iter(call.operator.parameters))
    return call.with_arguments((spelled.pop(first),), spelled)


def _nan_to_num(call: Call) -> dict[str, Any]:
    return {"posinf": torch.finfo(call.args[0].dtype).max, "neginf": torch.finfo(call.args[0].dtype).min}


def _rank_cut(matrix: Tensor) -> float:
    return torch.finfo(matrix.dtype).eps * max(matrix.shape[-2:])


def _pinv(call: Call) -> dict[str, Any]:
    cut = torch.tensor(_rank_cut(call.args[0]), dtype=torch.float64, device=call.args[0].device)
    return {"rtol": cut} if "rtol" in call.operator.parameters and call.argument("atol") is None else {}


@functools.cache
def _rms_norm_eps(kernel: Callable[..., Any], dtype: torch.dtype, device: torch.device) -> float:
    """It differs between releases, so the kernel is asked: its second result is `1 / sqrt(eps)` for zeros."""
    inverse = float(kernel(torch.zeros(1, 8, dtype=dtype, device=device), [8], None, None)[1])
    return 2.0 ** round(-2 * math.log2(inverse))


_DEFAULTS: dict[str, Callable[[Call], dict[str, Any]]] = {
    "nan_to_num": _nan_to_num,
    "linalg_pinv": _pinv,
    "linalg_lstsq": lambda call: {"rcond": _rank_cut(call.args[0])},
    "_fused_rms_norm": lambda call: {
        "eps": _rms_norm_eps(call.operator.function, call.args[0].dtype, call.args[0].device)
    },
}
