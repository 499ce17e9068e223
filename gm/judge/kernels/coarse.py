"""What a healthy 16-bit kernel rounds inside, although its formula may keep that in float32."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gm.run.nudge import Nudge
from gm.run.operators import Call
from gm.run.stream import Interceptor, Proceed
from gm.tensors.kinds import is_inexact, widened


class AsOnTensorCores(Interceptor):
    """For a pass with twins. Products take 16-bit factors, and attention's backward pass a rounded result."""

    def __init__(self, unit: float) -> None:
        self._nudge = Nudge(0, unit, spares_round=False)

    def operator(self, call: Call, proceed: Proceed) -> Any:
        operator = call.operator
        if operator.name == "_softmax_backward_data":  # that result's error is the same for a whole row
            rows = torch.ones_like(call.args[1].narrow(call.args[2], 0, 1), dtype=torch.float64).contiguous()
            return proceed(call.with_argument(1, widened(call.args[1]) * self._nudge(rows)))
        is_backward = operator.is_attention and operator.is_backward
        rounded = [call.argument("out")] if is_backward else [call.args[at] for at in operator.factors or ()]
        own = {
            id(each): each
            for each in rounded
            if isinstance(each, Tensor) and is_inexact(each) and not each.is_complex()
        }
        return proceed(call.map(lambda x: self._nudge(widened(x).contiguous().clone()) if id(x) in own else x))
