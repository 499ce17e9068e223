"""Where, and in which dtypes, a model computes."""

from __future__ import annotations

from typing import Any

import torch

from gm.environment.flags import STRICT, Flags
from gm.judge.operators import SCREENED_STEPS
from gm.run.operators import Call
from gm.run.steps.progress import Follower
from gm.run.stream import Proceed
from gm.tensors.kinds import SIXTEEN_BITS, is_inexact
from gm.tensors.tree import tensors_in


class Watch(Follower):
    def __init__(self, device: torch.device, steps: float = SCREENED_STEPS) -> None:
        """Of a run, so many `steps`."""
        self._device, self._steps = device, steps
        self.device_types: set[str] = set()
        self.dtypes: set[torch.dtype] = set()
        self.rounds_to: set[torch.dtype] = set()  # 16-bit dtypes; storing or widening such a tensor rounds nothing
        self.computes_in_16_bits = False
        self.sets_tf32 = False
        self.foreign: set[str] = set()  # other libraries' operators that compute something, and have no formula

    def operator(self, call: Call, proceed: Proceed) -> Any:
        result, operator = proceed(call), call.operator
        if self.progress.step >= self._steps:
            return result
        for tensor in tensors_in(result):
            self.dtypes.add(tensor.dtype)
            if operator.kind not in ("transfer", "view"):
                self.device_types.add(tensor.device.type)
            if tensor.dtype in SIXTEEN_BITS:
                self._note_16_bits(call, tensor.dtype)
        if operator.is_foreign and not call.in_kernel and any(map(is_inexact, call.tensors())):
            self.foreign.add(operator.label)
        if operator.factors:
            flags = Flags.current(self._device)
            self.sets_tf32 |= (flags.cudnn_tf32, flags.matmul) != (STRICT.cudnn_tf32, STRICT.matmul)
        return result

    def _note_16_bits(self, call: Call, dtype: torch.dtype) -> None:
        if call.operator.kind == "transfer":
            if any(tensor.is_floating_point() and tensor.dtype != dtype for tensor in call.tensors()):
                self.rounds_to.add(dtype)
        elif call.operator.kind not in ("lookup", "view"):
            self.rounds_to.add(dtype)
            self.computes_in_16_bits = True
