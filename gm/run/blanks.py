"""Filling new memory with NaN, so that code which reads it, or a kernel that leaves it unwritten, shows."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from gm.run.operators import Call
from gm.run.stream import Interceptor, Proceed
from gm.tensors.kinds import has_float_memory


class NanInNewMemory(Interceptor):
    is_outermost = True

    def operator(self, call: Call, proceed: Proceed) -> Any:
        result = proceed(call)
        is_new = call.operator.kind == "blank" and "empty" in call.operator.name and isinstance(result, Tensor)
        if is_new and has_float_memory(result):
            self.values.assign(result, result.new_full((), math.nan).expand(result.shape))
        return result
