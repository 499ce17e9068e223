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

from gm.environment.detect import CPU, TORCH_RELEASE
from gm.environment.flags import Flags
from gm.judge.errors import MASK, error_at_most, error_of, fetched, is_judged
from gm.judge.faults import OperatorFault
from gm.limits import OPERATOR, TF32_PRODUCT, TF32_UNIT
from gm.run.decisions import kind_of
from gm.run.exact import Exact, NoKernel
from gm.run.formulas.attention import bias_of
from gm.run.formulas.defaults import with_own_defaults
from gm.run.formulas.optimizers import is_fused_step
from gm.run.nudge import Nudge
from gm.run.operators import Call, Operator
from gm.run.runner import Context, Runner
from gm.run.steps.progress import FirstSteps, Follower
from gm.run.stream import Proceed
from gm.schema import RelativeError
from gm.tensors.kinds import SIXTEEN_BITS, float64_device, is_float8, is_inexact, is_narrow, unit_of, widened

_TERM_BY_TERM = 16  # times the limit, for a kernel that sums in 16 bits: that covers about 3,000 terms
# torch's healthy kernels for these round to 16 bits more than once, and get this many times the limit. Most backward
# kernels sum term by term. The other factors are twice what benchmarks/operators.py found.
_ROUNDS_OFTEN = {
    **dict.fromkeys(("index_add", "index_put", "index_reduce", "scatter", "put", "embedding", "col2im"), _TERM_BY_TERM),
    **dict.fromkeys(("cumprod", "prod", "loss", "loss2d", "backward"), _TERM_BY_TERM),
    **{"grid_sampler": 6, "logit": 5, "trilinear": 3, "cross_entropy": 2, "special": 2.5, "batch_norm": 2.2},
}
# The CPU's plain convolution adds up a batch item by item. Attention's backward kernels get what the others do.
_PRODUCT_ROUNDS_OFTEN = {"convolution_backward": 3.2} | dict.fromkeys(
    ("attention_backward", "cpu_backward"), _TERM_BY_TERM
)
# Some of torch's norms take the variance as E[x²] - E[x]². In float32, on groups of two, that reached 4,200 units.
_NORM_FACTOR = 64
# These have many right results, as with the signs of eigenvectors, or jump, or lose accuracy by design, or are whole
# layers. The module around them is judged.
_NOT_JUDGED = (
    *("linalg", "svd", "geqrf", "fmod", "remainder", "nextafter"),
    *("grid_sampler_2d_backward", "grid_sampler_3d_backward"),
    *("euclidean_dist", "cdist", "rnn", "lstm", "gru", "multi_head_attention"),
)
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
        limit = _limit_of(call) if is_due else None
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


def has_one_right_result(call: Call) -> bool:
    return not _is_among(call.operator, _NOT_JUDGED) and kind_of(call) != "step" and not call.argument("dropout_p")


def _is_among(operator: Operator, words: Sequence[str]) -> bool:
    """Whether it is one of torch's own, and its name holds one of these words."""
    return operator.is_torchs and any(f"_{word}_" in f"_{operator.name}_" for word in words)


def _limit_of(call: Call) -> RelativeError | None:
    """By the coarsest dtype among the arguments. None if none of them rounds."""
    tensors = [tensor for tensor in call.tensors() if is_inexact(tensor)]
    dtypes = {tensor.dtype for tensor in tensors if tensor.element_size() > 1}
    asked = call.argument("dtype") or call.argument("out_dtype")
    dtypes |= {asked} if dtypes and asked in SIXTEEN_BITS else set()
    if call.operator.factors and any(map(is_float8, tensors)):  # tensor cores add such products up in about 14 bits
        dtypes.add(torch.bfloat16)
    unit = max(map(unit_of, dtypes), default=0.0)
    if unit < unit_of(torch.float32) or not all(is_judged(t) or is_float8(t) or not t.numel() for t in tensors):
        return None
    if unit > unit_of(torch.float32):
        often = _PRODUCT_ROUNDS_OFTEN if call.operator.factors else _ROUNDS_OFTEN
        factor = max((times for word, times in often.items() if _is_among(call.operator, [word])), default=1)
        if call.operator.factors and TORCH_RELEASE < (2, 2) and tensors[0].device == CPU:
            factor = _TERM_BY_TERM  # as these releases multiply matrices there
        return OPERATOR.floor(unit * factor)
    if _may_multiply(call.operator):
        flags = Flags.current(tensors[0].device)
        if flags.matmul == "medium":
            return TF32_PRODUCT.floor(unit_of(torch.bfloat16))
        if flags.matmul == "high" or (flags.cudnn_tf32 and "conv" in call.operator.name):
            return TF32_PRODUCT.floor(TF32_UNIT)
    is_norm = _is_among(call.operator, ("batch_norm", "group_norm", "layer_norm"))
    return OPERATOR.floor().times(_NORM_FACTOR if is_norm else 1)


def _may_multiply(operator: Operator) -> bool:
    """Fused layers and other libraries' operators can hold products too."""
    is_fused = operator.name in ("_transformer_encoder_layer_fwd", "_trilinear")
    return bool(operator.factors) or is_fused or not operator.is_torchs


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
