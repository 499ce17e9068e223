"""The one operator whose result on this device is furthest from float64 on the CPU, given the same arguments."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name

from gm.environment.detect import CPU
from gm.environment.flags import Flags
from gm.run.hooks import calling_module
from gm.run.modes import Mode, mapped, tensors_in
from gm.run.runner import Runner
from gm.run.state import converted
from gm.tensors.kinds import is_inexact, widened

_ROUNDING = 32  # machine epsilons of the result's RMS: an operator this near to float64 is not at fault
_CLEARLY_WORSE = 4  # calls of one faulty kernel are within this factor of each other, and the first is named


@dataclass(frozen=True)
class Suspect:
    call: str  # as Python code
    args: Any  # copies, on the CPU
    kwargs: dict[str, Any]
    result: int  # which of its tensors differs most
    error: float  # in machine epsilons of that tensor's RMS
    module: str | None


def worst_operator(runner: Runner, flags: Flags) -> Suspect | None:
    """Kernels such as cuDNN's RNN have no twin on the CPU, so the public functions above them are tried second."""
    for mode in (_Kernels, _Functions):
        hunt = _Hunt(runner)
        runner.again(flags, within=[mode(hunt)])
        if hunt.worst is not None:
            return hunt.worst
    return None


class _Hunt:
    def __init__(self, runner: Runner) -> None:
        self._parts = runner.parts
        self.worst: Suspect | None = None

    def call(self, function: Any, name: str | None, args: Any, kwargs: dict[str, Any]) -> Any:
        if name is None or not any(map(is_inexact, tensors_in((args, kwargs)))):
            return function(*args, **kwargs)
        try:
            saved = mapped(lambda value: _on_cpu(value, None), (args, kwargs))
            wide = mapped(lambda value: _on_cpu(value, torch.float64), saved)
            exact = list(tensors_in(function(*wide[0], **wide[1])))
        except Exception:  # it has no float64 kernel on the CPU
            return function(*args, **kwargs)
        result = function(*args, **kwargs)
        compared = None if "backward" in name else 1  # a forward's other results are workspace
        for index, pair in enumerate(list(zip(tensors_in(result), exact, strict=False))[:compared]):
            if (error := _error(*pair)) > (_CLEARLY_WORSE * self.worst.error if self.worst else _ROUNDING):
                self.worst = Suspect(name, saved[0], saved[1], index, error, calling_module(self._parts))
        return result


class _Kernels(Mode):
    def __init__(self, hunt: _Hunt) -> None:
        super().__init__()
        self._hunt = hunt

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_view = not operator._schema.is_mutable and any(r.alias_info for r in operator._schema.returns)
        return self._hunt.call(
            operator, None if is_view or _is_arbitrary(str(operator)) else f"torch.ops.{operator}", args, kwargs
        )


class _Functions(TorchFunctionMode):
    def __init__(self, hunt: _Hunt) -> None:
        super().__init__()
        self._hunt = hunt

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = resolve_name(func)
        usable = (
            name
            and name.startswith("torch.")
            and not _is_arbitrary(name)
            and "__get__" not in name
            and "autograd" not in name
        )
        return self._hunt.call(func, name if usable else None, args, kwargs or {})


def _is_arbitrary(name: str) -> bool:
    return any(
        word in name for word in ("empty", "rand", "dropout", "bernoulli", "normal", "uniform", "_to_copy", ".to")
    )


def _on_cpu(value: Any, dtype: torch.dtype | None) -> Any:
    if isinstance(value, Tensor):
        return converted(value.detach(), CPU, dtype, copy=True)
    return CPU if isinstance(value, torch.device) and dtype else value


def _error(result: Tensor, exact: Tensor) -> float:
    if not is_inexact(result) or result.is_nested or result.shape != exact.shape or not exact.numel():
        return 0.0
    finite = exact.isfinite()
    size = float(exact[finite].abs().square().mean().sqrt())
    error = float(
        (widened(result.detach()).cpu() - exact)[finite].abs().square().mean().sqrt().nan_to_num(float("inf"))
    )
    return error / (size * torch.finfo(result.dtype).eps) if size > 0 else 0.0
