"""The operator check for torch's fused optimizers. An error is set against the change, and not the weight."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from gm.judge.faults import OperatorFault
from gm.judge.operators import copy_on_cpu
from gm.result import UNBOUNDED
from gm.run.formulas.optimizers import arguments_of, is_fused_step, stepped
from gm.run.operators import Call
from gm.run.steps.progress import Follower
from gm.run.stream import Proceed
from gm.schema import RelativeError
from gm.tensors.kinds import widened

FUSED_SHARE = 5e-4  # of a change. The kernels take 1 - beta2 in float32, which is off by up to 6e-5 at 0.999


class FusedSteps(Follower):
    """Keeps the first call of a fused optimizer that changes a weight or its own state wrongly."""

    def __init__(self) -> None:
        self.faults: list[OperatorFault] = []

    def operator(self, call: Call, proceed: Proceed) -> Any:
        if not is_fused_step(call) or self.faults or call.argument("found_inf") or not _are_plain(call):
            return proceed(call)
        before, result = call.map(copy_on_cpu), proceed(call)
        for at in range(len(call.args[0])):
            given = arguments_of(before, at, widened)
            if before.argument("is_first_step"):  # the buffer is still uninitialised
                given["momentum_buffer_list"] = torch.zeros_like(given["self"])
            for name, exact in stepped(call, given).items():
                error, limit = _error(call.argument(name)[at].detach().cpu(), exact, given[name])
                if error > limit and not self.faults:
                    shares = (RelativeError(share, share) for share in (error, limit))
                    self.faults.append(OperatorFault(before, self.progress.site(call.module), at, *shares))
        return result


def _are_plain(call: Call) -> bool:
    return all(type(each) in (Tensor, torch.nn.Parameter) and not each.is_complex() for each in call.tensors())


def _error(real: Tensor, exact: Tensor, before: Tensor) -> tuple[float, float]:
    """The error and its limit, as shares of the change. Storing the result rounds it too."""
    kind = torch.finfo(real.dtype)
    counted = (exact.abs() < kind.max) & before.isfinite()
    real, exact, before = widened(real)[counted], exact[counted], before[counted]
    change = float((exact - before).norm()) or kind.tiny
    stored = float((kind.eps * (exact.abs() + before.abs()) + kind.tiny).norm())
    return min(float((real - exact).nan_to_num(math.inf).norm()) / change, UNBOUNDED), FUSED_SHARE + stored / change
