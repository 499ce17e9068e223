"""The operator check: each operator of the real pass against float64, from that operator's own inputs.

Errors are taken relative to the size of the terms that an operator adds up, so a sum that cancels is no alarm. The RMS
limit also applies to the median element, so that one huge channel cannot hide the others. If a module with calls that
were left out is further from float64 than one operator may be, all of its calls are judged.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import msgspec
import torch
from torch import Tensor

from gm.environment.detect import CPU
from gm.environment.flags import Flags
from gm.judge.errors import error_at_most, error_of, fetched, is_each_within, is_judged, largest
from gm.judge.faults import OperatorFault
from gm.judge.gain import Gain, gain_in
from gm.judge.operator_limits import FILTER, has_one_right_result, limit_of, winograd_limit
from gm.limits import EQUAL, OPERATOR, SIDE_GAIN
from gm.run.decisions import likeness_of
from gm.run.exact import Exact, NoKernel
from gm.run.formulas.attention import bias_of
from gm.run.formulas.defaults import with_own_defaults
from gm.run.formulas.optimizers import is_fused_step
from gm.run.kernels.nodes import running_autograd_node
from gm.run.nudge import Nudge
from gm.run.operators import Call
from gm.run.runner import Runner
from gm.run.steps.progress import FirstSteps, Follower
from gm.run.stream import Crossing, Proceed
from gm.schema import RelativeError
from gm.tensors.kinds import SIXTEEN_BITS, float64_device, is_inexact, is_narrow, unit_of, widened
from gm.tensors.masks import MASK

# The first step makes an optimizer's state and the second uses it. A GradScaler or a warm-up may skip one.
SCREENED_STEPS = 3
_CLEARLY_WORSE = 2  # calls of one faulty kernel are within this factor of each other, and the first is named
# For finding the size of terms: a move far above float32's noise, in case a kernel has no float64, and still linear.
TERM_STEP, TERM_SAMPLES = 2.0**-16, 3
_ONE_ROUNDING = ("add", "sub", "mul", "div", "neg", "relu", "threshold_backward")  # in float32 too
_FEW_ELEMENTS = 1 << 16  # among more, float32 inside a 16-bit kernel tips some rounding


class Screen(Follower):
    """Finds the calls whose results are further from float64 than rounding explains."""

    def __init__(self, *, exact_on_cpu: bool = False, only: Collection[str] | None = None, thins: bool = False) -> None:
        """`only` are the modules to look at. With `thins`, a repeated call is judged in a module's call 4, 16, 64...

        That ends at the first 16-bit call, since a module's limit is then too wide to answer for the others.
        """
        self._exact_on_cpu, self._only, self._thins = exact_on_cpu, only, thins
        self._calls = Counter[str | None]()
        self._judged: set[Hashable] = set()
        self._trains = False
        self.may_disturb = False  # another library's operator may draw or count when it is called a second time
        self.thinned: set[str] = set()  # modules with a call that was left out
        self.faults: dict[str, OperatorFault] = {}  # a call of each unsound operator
        self.foreign: dict[str, float] = {}  # other libraries' 16-bit operators: the smallest change that fails

    def module(self, crossing: Crossing, value: Any) -> Any:
        self._calls[crossing.name] += not crossing.leaving
        return value

    def operator(self, call: Call, proceed: Proceed) -> Any:
        self.may_disturb |= call.operator.is_foreign and any(map(is_inexact, call.tensors()))
        if self.progress.step >= SCREENED_STEPS and not self._is_due_late(call):
            return proceed(call)
        is_due = call.operator.kind == "arithmetic" and has_one_right_result(call) and not is_fused_step(call.operator)
        is_due = is_due and not (call.in_kernel and call.operator.is_foreign)  # the kernel check answers for it
        limit = limit_of(call) if is_due and not self._leaves_out(call) else None
        if call.operator.name == "_int_mm" and not call.operator.writes:
            return self._of_integers(call, proceed)
        if limit is None:
            return proceed(call)
        before = call.with_copies_to_write()
        exact, result = self._exact(before), proceed(call)
        if exact and not call.operator.is_torchs and _has_16_bits(call):
            self.foreign[call.operator.label] = limit.rms
        results, of_filter = call.results_of(result), winograd_limit(call)
        for at, real, wide in _pairs(results, exact):
            rough = of_filter if of_filter and results[at] is result[FILTER] else None
            own, counted = largest([limit, rough]) if rough else limit, _counted(call, wide)
            if not _is_rounded_once(call, real, wide) and not _is_plainly_within(real, wide, own, counted):
                (error,) = fetched([error_of(real, wide, terms=self._terms(before, exact, at), counted=counted)])
                self._note(before, at, error, own)
            if rough or (call.operator.is_attention and real.dtype in SIXTEEN_BITS):
                least = limit.rms if rough else SIDE_GAIN.floor(unit_of(real.dtype))
                self._note_gain(before, at, gain_in(real, wide, unit_of(real.dtype), counted), least)
        return result

    def backward_ends(self, gradients: Mapping[str, Tensor]) -> None:
        self._trains |= bool(gradients)

    def _is_due_late(self, call: Call) -> bool:
        """A step's rounding error would hide a 16-bit kernel's fault. In training, judging them all costs too much."""
        return call.operator.is_foreign or (not self._trains and (_has_16_bits(call) or call.operator.is_attention))

    def _of_integers(self, call: Call, proceed: Proceed) -> Tensor:
        (exact,), result = self._exact(call), proceed(call)
        (error,) = fetched([error_of(result.to(exact.device).double(), exact.double())])
        self._note(call, 0, error, EQUAL)
        return result

    def _note_gain(self, call: Call, at: int, gain: Gain, least: float) -> None:
        """A wide limit hides a gain. So does one that is set against terms which cancel, as in a query's gradient."""
        limit = max(least, gain.chance)
        self._note(call, at, RelativeError(gain.size, gain.size), RelativeError(limit, limit))

    def _leaves_out(self, call: Call) -> bool:
        """Other shapes or numbers may choose another kernel, so such a call is never left out."""
        if self._only is not None:
            return call.module not in self._only
        self._thins = self._thins and not _has_16_bits(call)
        if not self._thins or call.module is None:
            return False
        likeness = likeness_of(call)
        if likeness in self._judged and not is_power_of_four(self._calls[call.module]):
            self.thinned.add(call.module)
            return True
        self._judged.add(likeness)
        return False

    def _note(self, call: Call, at: int, error: RelativeError, limit: RelativeError) -> None:
        known = self.faults.get(call.operator.label)
        if error.over(limit) > max(1.0, _CLEARLY_WORSE * known.error.over(known.limit) if known else 0):
            site = self.progress.site(call.module)
            site = msgspec.structs.replace(site, phase="backward") if running_autograd_node() is not None else site
            self.faults[call.operator.label] = OperatorFault(call.map(copy_on_cpu), site, at, error, limit)

    def _exact(self, call: Call, nudge: Nudge | None = None) -> list[Tensor]:
        return exact_results(with_own_defaults(call), nudge, on_cpu=self._exact_on_cpu)

    def _terms(self, call: Call, exact: list[Tensor], at: int) -> Tensor:
        """How far each element moves, per unit, when every argument is moved. For a product that is its terms' size."""
        operator = call.operator
        if operator.is_attention and not operator.is_backward and call.argument("query").dtype in SIXTEEN_BITS:
            call = _with_exact_scores(call)
        squares = torch.zeros_like(exact[at]).abs()
        for sample in range(TERM_SAMPLES):
            nudged = self._exact(call, Nudge(sample, TERM_STEP, spares_round=False))
            for _, moved, wide in _pairs(nudged[at:], [exact[at]]):
                squares += ((moved - wide) / TERM_STEP).abs().square()
        return (squares * 1.5 / TERM_SAMPLES).sqrt()  # each factor of a product moves by an RMS of the step / sqrt(3)


def is_power_of_four(count: int) -> bool:
    return count.bit_count() == 1 and count.bit_length() % 2 == 1


def _has_16_bits(call: Call) -> bool:
    return any(each.dtype in SIXTEEN_BITS for each in call.tensors())


def _is_rounded_once(call: Call, real: Tensor, exact: Tensor) -> bool:
    """No kernel can do better. Most small calls do as well, and this takes a GPU a third of the launches."""
    is_likely = (real.dtype in SIXTEEN_BITS and not call.operator.factors) or call.operator.name in _ONE_ROUNDING
    return is_likely and real.numel() <= _FEW_ELEMENTS and torch.equal(exact.to(real.dtype), real)


def _is_plainly_within(real: Tensor, exact: Tensor, limit: RelativeError, counted: Tensor | None) -> bool:
    """Without allowing for what cancels in it. A cheaper measure settles most calls."""
    if counted is None and limit == OPERATOR.floor():
        is_plain = error_at_most(real, exact).over(limit) <= 1
    else:
        is_plain = is_each_within(real, exact, limit.rms)
    return is_plain or fetched([error_of(real, exact, counted=counted)])[0].over(limit) <= 1


def exact_results(
    call: Call, nudge: Nudge | None = None, *, on_cpu: bool = False, spare: Collection[Tensor] = ()
) -> list[Tensor]:
    """The results with more bits. The call's own arguments stay as they are, but for the `spare` ones.

    There are none if no other kernel than the call's own gives them. A pass with twins then runs the operator as it
    is, or enters it, so that the reference and the module around it answer for it.
    """
    exact = Exact(nudge, prefers_formulas=True)
    if on_cpu or any(float64_device(tensor.device) != tensor.device for tensor in call.tensors()):
        call = call.map(copy_on_cpu)
    has_16_bits = _has_16_bits(call)
    kept = (each for each in call.written() if not any(each is other for other in spare))
    written = {id(each): exact.widen(each) if is_narrow(each) else each.clone() for each in kept}
    call = call.with_tensors(written)
    try:
        with torch.no_grad():
            results = call.results_of(exact.operator(call, Call.run))
    except NoKernel:
        return []
    return results if has_16_bits or not exact.in_float32 else []


def unsound_operators(runner: Runner, flags: Flags, *, exact_on_cpu: bool = False) -> list[OperatorFault]:
    """The check on its own. `exact_on_cpu` also finds an operator that this device gets wrong in float64."""
    screen = Screen(exact_on_cpu=exact_on_cpu)
    runner.again(flags, within=[FirstSteps(SCREENED_STEPS), screen])
    return list(screen.faults.values())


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
