"""The operator check for torch's fused optimizers. An error is set against the change, and not the weight."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from gm.environment.detect import CPU
from gm.environment.memory import fits
from gm.judge.faults import OperatorFault
from gm.judge.operators import SCREENED_STEPS, copy_on_cpu
from gm.result import UNBOUNDED
from gm.run.formulas.optimizers import arguments_of, is_fused_step, stepped
from gm.run.operators import Call, Operator
from gm.run.steps.progress import Follower
from gm.run.stream import Proceed
from gm.schema import RelativeError
from gm.tensors.kinds import copy_on, float64_device, widened

FUSED_SHARE = 5e-4  # of a change. The kernels take 1 - beta2 in float32, which is off by up to 6e-5 at 0.999
_ROOM = 2  # times its arguments: with so much free memory they are copied on the device, and not to the CPU


class FusedSteps(Follower):
    """Keeps the first call of a fused optimizer that changes a weight or its own state wrongly."""

    def __init__(self) -> None:
        self.faults: list[OperatorFault] = []

    def wants(self, operator: Operator) -> bool:
        return is_fused_step(operator)

    def operator(self, call: Call, proceed: Proceed) -> Any:
        is_due = is_fused_step(call.operator) and self.progress.step < SCREENED_STEPS
        if not is_due or self.faults or call.argument("found_inf") or not _are_plain(call):
            return proceed(call)
        device, size = call.args[0][0].device, sum(each.numel() * each.element_size() for each in call.tensors())
        home = device if float64_device(device) == device and fits(_ROOM * size, device) else CPU
        before = call.map(lambda value: copy_on(value, home) if isinstance(value, Tensor) else value)
        result = proceed(call)
        for at in range(len(call.args[0])):
            given = arguments_of(before, at, widened)
            if before.argument("is_first_step"):  # the buffer is still uninitialised
                given["momentum_buffer_list"] = torch.zeros_like(given["self"])
            for name, exact in stepped(call, given).items():
                error, limit = _error(call.argument(name)[at].detach().to(home), exact, given[name])
                if error > limit and not self.faults:
                    shares = (RelativeError(share, share) for share in (error, limit))
                    self.faults.append(
                        OperatorFault(before.map(copy_on_cpu), self.progress.site(call.module), at, *shares)
                    )
        return result


def _are_plain(call: Call) -> bool:
    return all(type(each) in (Tensor, torch.nn.Parameter) and not each.is_complex() for each in call.tensors())


def _error(real: Tensor, exact: Tensor, before: Tensor) -> tuple[float, float]:
    """The error and its limit, as shares of the change. Storing the result rounds it too."""
    kind = torch.finfo(real.dtype)
    left_out = ~((exact.abs() < kind.max) & before.isfinite())
    parts = (
        exact - before,
        kind.eps * (exact.abs() + before.abs()) + kind.tiny,
        (widened(real) - exact).nan_to_num(math.inf),
    )
    change, stored, error = torch.stack([each.masked_fill(left_out, 0).norm() for each in parts]).tolist()
    change = change or kind.tiny
    return min(error / change, UNBOUNDED), FUSED_SHARE + stored / change
