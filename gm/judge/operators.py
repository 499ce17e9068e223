"""The operator check: each operator of the real pass against float64, from that operator's own inputs.

A first pass screens every call by the size of its result. A second looks only at the suspects, and also allows for
what cancels in them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from gm.environment.detect import CPU
from gm.environment.flags import Flags
from gm.judge.errors import MASK, error_at_most, error_of, fetched, is_judged
from gm.judge.faults import OperatorFault
from gm.judge.operator_limits import has_one_right_result, limit_of
from gm.limits import OPERATOR
from gm.run.exact import Exact, NoKernel
from gm.run.formulas.attention import bias_of
from gm.run.formulas.defaults import with_own_defaults
from gm.run.formulas.optimizers import is_fused_step
from gm.run.nudge import Nudge
from gm.run.operators import Call
from gm.run.runner import Context, Runner
from gm.run.steps.progress import FirstSteps, Follower
from gm.run.stream import Proceed
from gm.schema import RelativeError
from gm.tensors.kinds import SIXTEEN_BITS, float64_device, is_inexact, is_narrow, widened

# The first step makes an optimizer's state and the second uses it. A GradScaler or a warm-up may skip one.
SCREENED_STEPS = 3
_CLEARLY_WORSE = 2  # calls of one faulty kernel are within this factor of each other, and the first is named
_STEP, _SAMPLES = 2.0**-16, 3  # a move far above float32's noise, in case a kernel has no float64, and still linear


class _Judge(Follower):
    """Gives `judge` each call that rounds, under a name that it also has in another pass."""

    def __init__(self, exact_on_cpu: bool) -> None:
        self._counts: Counter[str] = Counter()
        self._exact_on_cpu = exact_on_cpu

    def operator(self, call: Call, proceed: Proceed) -> Any:
        is_due = call.operator.kind == "arithmetic" and has_one_right_result(call) and not is_fused_step(call)
        limit = limit_of(call) if is_due else None
        if limit is None:
            return proceed(call)
        self._counts[call.operator.label] += 1
        return self.judge((call.operator.label, self._counts[call.operator.label]), call, proceed, limit)

    def judge(self, site: Hashable, call: Call, proceed: Proceed, limit: RelativeError) -> Any:
        raise NotImplementedError

    def exact(self, call: Call, nudge: Nudge | None = None) -> list[Tensor]:
        return exact_results(with_own_defaults(call), nudge, on_cpu=self._exact_on_cpu)


def exact_results(call: Call, nudge: Nudge | None = None, *, on_cpu: bool = False) -> list[Tensor]:
    """The results with more bits. The call's own arguments stay as they are.

    There are none if no other kernel than the call's own gives them. A pass with twins then runs the operator as it
    is, or enters it, so that the reference and the module around it answer for it.
    """
    exact = Exact(nudge)
    if on_cpu or any(float64_device(tensor.device) != tensor.device for tensor in call.tensors()):
        call = call.map(copy_on_cpu)
    has_16_bits = any(tensor.dtype in SIXTEEN_BITS for tensor in call.tensors())
    written = {id(each): exact.widen(each) if is_narrow(each) else each.clone() for each in call.written()}
    call = call.map(lambda value: written.get(id(value), value)) if written else call
    try:
        with torch.no_grad():
            results = call.results_of(exact.operator(call, Call.run))
    except NoKernel:
        return []
    return results if has_16_bits or not exact.in_float32 else []


class Screen(_Judge):
    """Finds the calls whose results are further from float64 than rounding explains, if nothing cancels in them."""

    def __init__(self, *, exact_on_cpu: bool = False) -> None:
        super().__init__(exact_on_cpu)
        self._judged: list[tuple[Hashable, RelativeError]] = []
        self._errors: list[Tensor] = []
        self.foreign: dict[str, float] = {}  # other libraries' 16-bit operators: the smallest change that fails

    def judge(self, site: Hashable, call: Call, proceed: Proceed, limit: RelativeError) -> Any:
        exact = self.exact(call)
        result = proceed(call)
        if exact and not call.operator.is_torchs and any(each.dtype in SIXTEEN_BITS for each in call.tensors()):
            self.foreign[call.operator.label] = limit.rms
        for _, real, wide in _pairs(call.results_of(result), exact):
            self._judged.append((site, limit))
            counted = _counted(call, wide)
            has_room = counted is None and limit == OPERATOR.floor()
            self._errors.append(error_at_most(real, wide) if has_room else error_of(real, wide, counted=counted))
        return result

    def faults(self, run: Callable[[Sequence[Context]], object]) -> list[OperatorFault]:
        """After the pass, a call of each unsound operator. `run` makes that pass again, if there are suspects."""
        errors = zip(self._judged, fetched(self._errors), strict=True)
        exam = _Exam({site for (site, limit), error in errors if error.over(limit) > 1}, self._exact_on_cpu)
        if exam.suspects:
            run([exam])
        return list(exam.faults.values())


class _Exam(_Judge):
    def __init__(self, suspects: Collection[Hashable], exact_on_cpu: bool) -> None:
        super().__init__(exact_on_cpu)
        self.suspects = suspects
        self.faults: dict[str, OperatorFault] = {}

    def judge(self, site: Hashable, call: Call, proceed: Proceed, limit: RelativeError) -> Any:
        if site not in self.suspects:
            return proceed(call)
        before, exact = call.map(copy_on_cpu), self.exact(call)
        terms = self._terms(call, exact)
        result = proceed(call)
        for at, real, wide in _pairs(call.results_of(result), exact):
            (error,) = fetched([error_of(real, wide, terms=terms.get(at), counted=_counted(call, wide))])
            known = self.faults.get(call.operator.label)
            if error.over(limit) > max(1.0, _CLEARLY_WORSE * known.error.over(known.limit) if known else 0):
                self.faults[call.operator.label] = OperatorFault(
                    before, self.progress.site(call.module), at, error, limit
                )
        return result

    def _terms(self, call: Call, exact: list[Tensor]) -> dict[int, Tensor]:
        """How far each element moves, per unit, when every argument is moved. For a product that is its terms' size."""
        if (
            call.operator.is_attention
            and not call.operator.is_backward
            and call.argument("query").dtype in SIXTEEN_BITS
        ):
            call = _with_exact_scores(call)
        squares = [torch.zeros_like(tensor).abs() for tensor in exact]
        for sample in range(_SAMPLES):
            for at, moved, wide in _pairs(self.exact(call, Nudge(sample, _STEP, spares_round=False)), exact):
                squares[at] += ((moved - wide) / _STEP).abs().square()
        # Each factor of a product moves by an RMS of `_STEP / sqrt(3)`.
        return {at: (total * 1.5 / _SAMPLES).sqrt() for at, total in enumerate(squares) if is_inexact(total)}


def unsound_operators(runner: Runner, flags: Flags, *, exact_on_cpu: bool = False) -> list[OperatorFault]:
    """The check on its own. `exact_on_cpu` also finds an operator that this device gets wrong in float64."""
    screen = Screen(exact_on_cpu=exact_on_cpu)

    def start(within: Sequence[Context]) -> object:
        return runner.again(flags, within=[FirstSteps(SCREENED_STEPS), *within])

    start([screen])
    return screen.faults(start)


def _pairs(results: list[Tensor], exact: list[Tensor]) -> list[tuple[int, Tensor, Tensor]]:
    pairs = enumerate(zip(results, exact, strict=False))
    return [
        (at, real.detach().to(wide.device), wide)
        for at, (real, wide) in pairs
        if is_judged(real) and (real.shape, real.is_complex()) == (wide.shape, wide.is_complex())
    ]


def _counted(call: Call, exact: Tensor) -> Tensor | None:
    """Kernels give what they like for a query that may attend to nothing, and for a row that is in no group."""
    if "grouped_mm" in call.operator.name and (call.args[0].ndim, exact.ndim) == (2, 2):
        return (torch.arange(len(exact), device=exact.device) < call.argument("offs")[-1].to(exact.device))[:, None]
    bias = bias_of(call) if call.operator.is_attention else None
    if bias is None:
        return None
    attended = (bias > MASK).any(-1, keepdim=True).to(exact.device)
    return attended if "scaled_dot" in call.operator.name and not call.operator.is_backward else attended.all()


def _with_exact_scores(call: Call) -> Call:
    """Attention kernels keep their scores in float32, and round only what multiplies the values."""
    values = call.argument("value")
    return call.map(lambda x: widened(x) if is_inexact(x) and x is not values else x)


def copy_on_cpu(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to(CPU, copy=True)
    return CPU if isinstance(value, torch.device) else value
