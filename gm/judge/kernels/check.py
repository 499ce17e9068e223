"""The passes of the kernel check: one for the kernels that have a formula, and one for compiled regions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from gm.environment.flags import Flags
from gm.judge.faults import KernelFault
from gm.judge.kernels.calls import Judge
from gm.judge.kernels.formula import NoFormula
from gm.judge.operators import is_power_of_four
from gm.run.blame import Unavailable
from gm.run.blanks import NanInNewMemory
from gm.run.kernels.regions import regions_to
from gm.run.kernels.routing import KernelCall
from gm.run.operators import Call
from gm.run.runner import Pass, Runner
from gm.run.steps.progress import Follower, Progress
from gm.run.stream import Launch, Proceed
from gm.tensors.tree import tensors_in

_FIRST_CALLS = 3  # of a region. After those, its calls 4, 16, 64 and so on are judged


class _KernelCheck(Follower):
    def __init__(self, shows: KernelFault | None) -> None:
        self.judge = Judge(lambda: self.progress, shows=shows)

    def kernel(self, call: KernelCall, proceed: Launch) -> Any:
        with call.aside():
            self._read(call.tensors())
        return self.judge.judged(call, proceed)

    def operator(self, call: Call, proceed: Proceed) -> Any:
        overwrites = self.judge.overwrites
        if overwrites and not call.in_kernel and call.operator.kind != "view":
            is_filled = call.operator.kind == "blank" or call.operator.name == "copy" or "out" in call.operator.writes
            overwrites.clear(call.written() if is_filled else ())
            self._read(() if call.operator.kind == "blank" else call.tensors())
        return proceed(call)

    def result(self, value: Any) -> None:
        self._read(value)

    def step_ends(self, value: Any) -> None:
        self._read(value)

    def gradients(self, found: Mapping[str, Tensor]) -> None:
        self._read(found)

    def _read(self, value: Any) -> None:
        self.judge.note(self.judge.overwrites.read_in(tensors_in(value)))


def check_kernels(run: Pass, shows: KernelFault | None = None) -> Judge:
    """New memory holds NaN, so that what a kernel leaves unwritten shows."""
    check = _KernelCheck(shows)
    try:
        run([NanInNewMemory(), check])
    except Unavailable as error:
        if not check.judge.findings.fault:  # after which the model may well raise
            check.judge.findings.obstacle = str(error)
    return check.judge


def check_regions(runner: Runner, flags: Flags) -> Judge:
    """A region that draws, or that launches a Triton kernel, is no formula of itself."""
    judge, calls, progress = Judge(lambda: progress, of_regions=True), Counter[Any](), Progress()

    def take(call: KernelCall) -> Any:
        calls[call.kernel] += 1
        if calls[call.kernel] > _FIRST_CALLS and not is_power_of_four(calls[call.kernel]):
            return call.run()
        results = []
        try:
            return judge.judged(call, lambda own: results.append(own.run()) or results[0])  # type: ignore[func-returns-value]
        except NoFormula as error:
            judge.findings.obstacle = judge.findings.obstacle or str(error)
            return results[0]

    try:
        runner.again(flags, within=[regions_to(take)], compiled=True)
    except Unavailable as error:
        judge.findings.obstacle = str(error)
    return judge
