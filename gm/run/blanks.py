"""Filling new memory with NaN, so that code which reads it, or a kernel that leaves it unwritten, shows."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from gm.run.operators import Call
from gm.run.stream import Interceptor, Proceed
from gm.tensors.kinds import has_memory, is_narrow


class NanInNewMemory(Interceptor):
    is_outermost = True

    def operator(self, call: Call, proceed: Proceed) -> Any:
        result = proceed(call)
        is_new = call.operator.kind == "blank" and "empty" in call.operator.name and isinstance(result, Tensor)
        if is_new and has_memory(result) and (is_narrow(result) or result.dtype == torch.float64):
            self.values.assign(result, result.new_full((), math.nan).expand(result.shape))
        return result
