"""What the scripts of `--repro` need of a case: its modules, or one call of a kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gm.cases.build import built
from gm.cases.discover import case_at
from gm.environment.flags import Flags
from gm.errors import UsageError
from gm.key import Precision
from gm.run.kernels.arguments import copied, results_in, with_tensors
from gm.run.kernels.routing import KernelCall
from gm.run.stream import Interceptor, Launch


def modules_of(root: str, name: str) -> Callable[[str, torch.dtype | None], dict[str, torch.nn.Module]]:
    """Loads a case, and gives a function that builds its modules on a device."""
    case = case_at(Path(root), name)

    def modules(device: str, dtype: torch.dtype | None) -> dict[str, torch.nn.Module]:
        with built(case, torch.device("cpu")) as runner:
            for module in runner.parts.roots.values():
                module.to(device, dtype)
            return runner.parts.modules()

    modules("cpu", None)  # building it may register kernels
    return modules


def kernel_of(
    root: str, name: str, device: str, precision: Precision, kernel: str, number: int
) -> Callable[[dict[str, torch.Tensor]], dict[str, Any]]:
    """Runs a case, and gives one call of a kernel in it as a function of its tensors, by name."""
    with built(case_at(Path(root), name), torch.device(device)) as runner:
        runner.run(Flags.of(precision))
        runner.again(Flags.of(precision), within=[catcher := _Catcher(kernel, number)])
    if (call := catcher.call) is None:
        raise UsageError(f"The case {name} no longer makes that call of {kernel}.")

    def again(tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        args, kwargs = with_tensors((call.args, call.kwargs), call.tensors(), tensors)
        return {part.name: leaf for part, leaf in results_in(call.function(*args, **kwargs)).items()}

    return again


class _Catcher(Interceptor):
    def __init__(self, kernel: str, number: int) -> None:
        self._kernel, self._left = kernel, number + 1
        self.call: KernelCall | None = None

    def kernel(self, call: KernelCall, proceed: Launch) -> Any:
        self._left -= call.kernel.name == self._kernel
        if not self._left and self.call is None:
            args, kwargs = copied((call.args, call.kwargs), lambda tensor: tensor)
            self.call = replace(call, args=args, kwargs=kwargs)
        return proceed(call)
