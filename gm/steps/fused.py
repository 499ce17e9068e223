"""Judging torch's fused optimizers against their formulas.

The run in float64 does not use these kernels. The operator check needs them in float64, which a GPU's refuse, and it
sets an error against the weights, beside which one update is tiny.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gm.deep.operators import OperatorFault
from gm.result import UNBOUNDED
from gm.run.operators import Call
from gm.run.stream import Interceptor, Proceed
from gm.schema import RelativeError
from gm.tensors.kinds import widened

_SHARE = 5e-4  # of a change. The kernels take 1 - beta2 in float32, which is off by up to 6e-5 at 0.999
_Values = dict[str, Any]  # of the kernel's arguments by name, for one parameter and in float64
_Formula = Callable[[_Values], dict[str, Tensor]]  # gives the new value of each argument that is written


class FusedSteps(Interceptor):
    """Keeps the first call of a fused optimizer that changes a weight or its own state wrongly."""

    def __init__(self) -> None:
        self.faults: list[OperatorFault] = []

    def operator(self, call: Call, proceed: Proceed) -> Any:
        formula = _FORMULAS.get(call.operator.label)
        if formula is None or self.faults or call.argument("found_inf") or not _are_plain(call):
            return proceed(call)
        before = call.map(lambda value: value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value)
        result = proceed(call)
        for at in range(len(call.args[0])):
            given = _values(before, at)
            for name, exact in formula(given).items():
                error, limit = _error(call.argument(name)[at].detach().cpu(), exact, given[name])
                if error > limit and not self.faults:
                    self.faults.append(OperatorFault(before, at, *(RelativeError(x, x) for x in (error, limit))))
        return result


def _are_plain(call: Call) -> bool:
    return all(type(each) in (Tensor, torch.nn.Parameter) and not each.is_complex() for each in call.tensors())


def _values(call: Call, at: int) -> _Values:
    named = {name: call.argument(name) for name in call.operator.parameters}
    own = {name: (each[at] if each else None) if isinstance(each, list) else each for name, each in named.items()}
    values: _Values = {name: widened(each) if isinstance(each, Tensor) else each for name, each in own.items()}
    values["grads"] = values["grads"] / (values["grad_scale"] or 1) * (-1 if values["maximize"] else 1)
    return values


def _error(real: Tensor, exact: Tensor, before: Tensor) -> tuple[float, float]:
    """The error and its limit, as shares of the change. Storing the result rounds it too."""
    kind = torch.finfo(real.dtype)
    counted = (exact.abs() < kind.max) & before.isfinite()
    real, exact, before = widened(real)[counted], exact[counted], before[counted]
    change = float((exact - before).norm()) or kind.tiny
    stored = float((kind.eps * (exact.abs() + before.abs()) + kind.tiny).norm())
    return min(float((real - exact).nan_to_num(math.inf).norm()) / change, UNBOUNDED), _SHARE + stored / change


def _adam(v: _Values, *, is_decoupled: bool) -> dict[str, Tensor]:
    decay, step = v["weight_decay"] * v["self"], v["state_steps"]
    gradient = v["grads"] if is_decoupled else v["grads"] + decay
    mean = v["beta1"] * v["exp_avgs"] + (1 - v["beta1"]) * gradient
    square = v["beta2"] * v["exp_avg_sqs"] + (1 - v["beta2"]) * gradient**2
    new = {"exp_avgs": mean, "exp_avg_sqs": square}
    if v["amsgrad"]:
        square = new["max_exp_avg_sqs"] = torch.maximum(v["max_exp_avg_sqs"], square)
    direction = mean / (1 - v["beta1"] ** step) / ((square / (1 - v["beta2"] ** step)).sqrt() + v["eps"])
    return {"self": v["self"] - v["lr"] * (direction + decay * is_decoupled), **new}


def _sgd(v: _Values) -> dict[str, Tensor]:
    gradient, new = v["grads"] + v["weight_decay"] * v["self"], {}
    if v["momentum"]:
        if v["is_first_step"]:  # the buffer is still uninitialised
            v["momentum_buffer_list"] = torch.zeros_like(gradient)
        share = 1 if v["is_first_step"] else 1 - v["dampening"]
        velocity = new["momentum_buffer_list"] = v["momentum"] * v["momentum_buffer_list"] + share * gradient
        gradient = gradient + v["momentum"] * velocity if v["nesterov"] else velocity
    return {"self": v["self"] - v["lr"] * gradient, **new}


def _adagrad(v: _Values) -> dict[str, Tensor]:
    gradient = v["grads"] + v["weight_decay"] * v["self"]
    total, rate = v["state_sums"] + gradient**2, v["lr"] / (1 + (v["state_steps"] - 1) * v["lr_decay"])
    return {"self": v["self"] - rate * gradient / (total.sqrt() + v["eps"]), "state_sums": total}


_FORMULAS: dict[str, _Formula] = {
    "aten._fused_adam_": functools.partial(_adam, is_decoupled=False),
    "aten._fused_adamw_": functools.partial(_adam, is_decoupled=True),
    "aten._fused_sgd_": _sgd,
    "aten._fused_adagrad_": _adagrad,
}
