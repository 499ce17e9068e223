"""The fused optimizers and the kernels of a GradScaler. Their float64 forms read some arguments as float32."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gm.run.formulas.pieces import Widen
from gm.run.operators import Call, Operator
from gm.tensors.tree import tensors_in

Arguments = dict[str, Any]  # of a fused optimizer by name, for one parameter and in float64


def formula_of(call: Call) -> Callable[[Call, Widen], Any] | None:
    return _stepped if is_fused_step(call.operator) else _SCALER.get(call.operator.label)


def is_fused_step(operator: Operator) -> bool:
    return operator.label in _STEPS


def arguments_of(call: Call, at: int, widen: Widen) -> Arguments:
    named = {name: call.argument(name) for name in call.operator.parameters}
    own = {name: (each[at] if each else None) if isinstance(each, list) else each for name, each in named.items()}
    return {name: widen(each) if isinstance(each, Tensor) else each for name, each in own.items()}


def stepped(call: Call, given: Arguments) -> dict[str, Tensor]:
    """The new value of each argument that the step writes."""
    unscaled = given["grads"] if given["grad_scale"] is None else given["grads"] / given["grad_scale"]
    new = _STEPS[call.operator.label](given | {"grads": -unscaled if given["maximize"] else unscaled})
    return new if given["grad_scale"] is None else new | {"grads": unscaled}


def _stepped(call: Call, widen: Widen) -> None:
    for at in () if call.argument("found_inf") else range(len(call.args[0])):
        given = arguments_of(call, at, widen)
        for name, value in stepped(call, given).items():
            given[name].copy_(value)


def _adam(v: Arguments, *, is_decoupled: bool) -> dict[str, Tensor]:
    decay, step = v["weight_decay"] * v["self"], v["state_steps"]
    gradient = v["grads"] if is_decoupled else v["grads"] + decay
    mean = v["beta1"] * v["exp_avgs"] + (1 - v["beta1"]) * gradient
    square = v["beta2"] * v["exp_avg_sqs"] + (1 - v["beta2"]) * gradient**2
    new = {"exp_avgs": mean, "exp_avg_sqs": square}
    if v["amsgrad"]:
        square = new["max_exp_avg_sqs"] = torch.maximum(v["max_exp_avg_sqs"], square)
    direction = mean / (1 - v["beta1"] ** step) / ((square / (1 - v["beta2"] ** step)).sqrt() + v["eps"])
    return {"self": v["self"] - v["lr"] * (direction + decay * is_decoupled), **new}


def _sgd(v: Arguments) -> dict[str, Tensor]:
    gradient, new = v["grads"] + v["weight_decay"] * v["self"], {}
    if v["momentum"]:
        is_first = v["is_first_step"]  # the buffer is still uninitialised
        velocity = gradient if is_first else v["momentum"] * v["momentum_buffer_list"] + (1 - v["dampening"]) * gradient
        gradient = gradient + v["momentum"] * velocity if v["nesterov"] else velocity
        new["momentum_buffer_list"] = velocity
    return {"self": v["self"] - v["lr"] * gradient, **new}


def _adagrad(v: Arguments) -> dict[str, Tensor]:
    gradient = v["grads"] + v["weight_decay"] * v["self"]
    total, rate = v["state_sums"] + gradient**2, v["lr"] / (1 + (v["state_steps"] - 1) * v["lr_decay"])
    return {"self": v["self"] - rate * gradient / (total.sqrt() + v["eps"]), "state_sums": total}


def _unscaled(call: Call, widen: Widen) -> None:
    found, inverse = call.argument("found_inf"), widen(call.argument("inv_scale"))
    for gradient in tensors_in(call.args[0]):
        found.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(inverse.reshape(()))


def _rescaled(call: Call, _: Widen) -> Tensor:
    scale, streak, found, growth, backoff, interval = call.args
    if found:
        streak.zero_()
        return scale.mul_(backoff)
    if streak.add_(1) == interval:
        streak.zero_()
        scale.mul_(growth if scale * growth < torch.finfo(torch.float32).max else 1)
    return scale


_STEPS: dict[str, Callable[[Arguments], dict[str, Tensor]]] = {
    "aten._fused_adam_": functools.partial(_adam, is_decoupled=False),
    "aten._fused_adamw_": functools.partial(_adam, is_decoupled=True),
    "aten._fused_sgd_": _sgd,
    "aten._fused_adagrad_": _adagrad,
}
_SCALER: dict[str, Callable[[Call, Widen], Any]] = {
    "aten._amp_foreach_non_finite_check_and_unscale_": _unscaled,
    "aten._amp_update_scale_": _rescaled,
}
