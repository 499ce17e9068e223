"""Decisions: the operators whose result jumps, such as a top-k, a cast to float8, a sample or a ReLU's gradient.

Rounding can tip one either way. A pass's decisions are kept, and replayed in another pass, so that smooth noise can be
told from a tie.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from gm.environment.detect import CPU
from gm.run.blame import GM, TORCH
from gm.run.operators import Call, Operator
from gm.run.steps.progress import Follower
from gm.run.stream import Interceptor, Proceed
from gm.tensors.kinds import comparable, copy_on, is_dense, is_float8, is_inexact, size_of, widened
from gm.tensors.tree import mapped, tensors_in

# step: the whole result is constant between its jumps. selection: it gives values and their indices.
# gate: a gradient that is let through or not, according to the second argument.
Kind = Literal["step", "selection", "gate"]

COMPARISONS = ("gt", "lt", "ge", "le")
_KINDS: dict[str, Kind] = {
    **dict.fromkeys((*COMPARISONS, "eq", "ne", "sign", "sgn", "signbit", "heaviside"), "step"),
    **dict.fromkeys(("round", "floor", "ceil", "trunc", "floor_divide", "bucketize", "searchsorted", "histc"), "step"),
    **dict.fromkeys(("argmax", "argmin", "nms", "nonzero"), "step"),
    **dict.fromkeys(("topk", "sort", "max", "min", "kthvalue", "median", "cummax", "cummin"), "selection"),
    **dict.fromkeys(("threshold_backward", "hardtanh_backward", "hardsigmoid_backward"), "gate"),
    **dict.fromkeys(("leaky_relu_backward", "hardshrink_backward", "softshrink_backward"), "gate"),
}
_DRAWS = ("multinomial", "bernoulli", "poisson", "binomial")
POOLS = ("max_pool2d_with_indices", "max_pool3d_with_indices", "adaptive_max_pool2d", "adaptive_max_pool3d")
_QUANTISERS = ("fake_quantize", "_fake_quantize", "quantize_per")
ON_DEVICE = 1 << 16  # elements: waiting for the device to hand over fewer costs more than their memory


def may_sample(operator: Operator) -> bool:
    return operator.name in _DRAWS


def is_sampled(call: Call) -> bool:
    """Whether it draws with odds that the model has computed. With a fixed chance, every pass draws the same."""
    return may_sample(call.operator) and not isinstance(call.argument("p"), (int, float))


def kind_of(call: Call) -> Kind | None:
    if not call.reads_bits and not may_decide(call.operator):
        return None
    name, first = call.operator.name, call.args[0] if call.args else None
    if is_sampled(call):
        return "step"
    if not isinstance(first, Tensor) or not is_dense(first):
        return None
    if call.reads_bits:
        return "step" if call.operator.kind != "blank" and (call.operator.makes or call.operator.writes) else None
    if name == "copy":
        return "step" if isinstance(call.args[1], Tensor) and _is_stepped(call.args[1].dtype, first.dtype) else None
    if name.startswith("_scaled_mm"):
        return "step" if _is_stepped(torch.float32, call.argument("out_dtype") or first.dtype) else None
    if name in COMPARISONS and any(each.is_floating_point() for each in call.tensors()):
        return "step"
    if not first.is_floating_point():  # each device sorts equal integers, such as experts' numbers, in its own order
        return "selection" if name in ("topk", "sort") else None
    if name in POOLS:  # the value is continuous. The gradient jumps, and so do the indices
        return "selection" if call.has_gradient or _hands_on_indices(call) else None
    if name == "_to_copy":
        return "step" if _is_stepped(first.dtype, call.kwargs.get("dtype") or first.dtype) else None
    if name.startswith(_QUANTISERS) and not call.operator.is_backward:
        return "step"
    if name in ("max", "min", "median") and "dim" not in call.operator.parameters:
        return None
    return "step" if name == "div" and call.kwargs.get("rounding_mode") else _KINDS.get(name)


def _hands_on_indices(call: Call) -> bool:
    """The operator always makes them. torch's function for `return_indices` is known by its name."""
    return call.frame is not None and call.frame.f_code.co_name.endswith("_with_indices")


def is_a_guard(call: Call) -> bool:
    """Whether it is a comparison that falls one way throughout, as in an assert. What that looks at is often noise."""
    if call.operator.name not in (*COMPARISONS, "eq", "ne") or call.operator.writes:
        return False
    found = call.run()
    return bool(found.all() == found.any())


@functools.cache
def may_decide(operator: Operator) -> bool:
    name = operator.name
    return name in (*_KINDS, *_DRAWS, *POOLS, "copy", "_to_copy", "div") or name.startswith(
        (*_QUANTISERS, "_scaled_mm")
    )


def _is_stepped(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a cast rounds to an integer, or to fewer than 16 bits."""
    return (
        source.is_floating_point
        and size_of(source) > 1
        and not target.is_complex
        and (not target.is_floating_point or size_of(target) == 1)
    )


def likeness_of(call: Call) -> Hashable:
    """What a call shares with the same one of another pass, in another dtype."""
    given = call.args[:2] if "half_to_float" in call.operator.parameters else (*call.args, *call.kwargs.values())
    return call.operator.name or call.operator.label, call.module, line_of(call), tuple(map(_signature, given))


class _CallNames:
    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()
        self.rank = 0

    def of(self, call: Call, step: int) -> Hashable:
        name = step, likeness_of(call)
        self._counts[name] += 1
        return name, self._counts[name], self.rank


class Taken(NamedTuple):
    """How one decision fell. Training makes those of ReLUs and pools by the million, so only their choice is kept."""

    step: int
    place: str
    module: str | None
    kind: Kind
    tensors: list[Tensor]  # the last is the choice

    def is_as(self, other: Taken) -> bool:
        """Of most gates, the value that they looked at is kept, and its side of a whole number decides."""
        own, theirs = (each.tensors[-1].cpu() for each in (self, other))
        if self.kind == "gate" and own.is_floating_point():
            return torch.equal(own.double().floor(), theirs.double().floor())
        return _is_same_step(own, theirs)


class _OfDecisions(Follower):
    def __init__(self) -> None:
        self._names = _CallNames()

    def wants(self, operator: Operator) -> bool:
        return may_decide(operator)

    def on_rank(self, rank: int) -> Interceptor:
        self._names.rank = rank
        return self


class Decisions(_OfDecisions):
    """Keeps the decisions of a pass, or of a run's first `steps`."""

    def __init__(self, steps: float = math.inf) -> None:
        super().__init__()
        self._steps = steps
        self.taken: dict[Hashable, Taken] = {}
        self.can_move_values = False  # some decision is not only of a gradient
        self.depend_on_dtypes = False  # some reads bits, or rounds to float8

    def operator(self, call: Call, proceed: Proceed) -> Any:
        result, name, step = proceed(call), call.operator.name, self.progress.step
        if step >= self._steps or not (kind := kind_of(call)):
            return result
        if name == "threshold_backward" or name in POOLS:
            choice = result[1].int() if name in POOLS else _is_let_through(call)
            kept = [choice if choice.numel() <= ON_DEVICE else choice.cpu()]
            self.can_move_values |= _hands_on_indices(call)
        else:
            kept = [copy_on(tensor, CPU) for tensor in ([call.args[1]] if kind == "gate" else tensors_in(result))]
            self.can_move_values |= kind != "gate"
            self.depend_on_dtypes |= call.reads_bits or any(map(is_float8, kept))
        if kept:
            self.taken[self._names.of(call, step)] = Taken(step, call.place, call.module, kind, kept)
        return result

    def join(self, other: Decisions) -> None:
        self.taken |= other.taken
        self.can_move_values |= other.can_move_values

    def are_as(self, others: Mapping[Hashable, Taken]) -> bool:
        """Whether replaying those would change nothing."""
        return self.first_unlike(others) is None

    def first_unlike(self, others: Mapping[Hashable, Taken]) -> Taken | None:
        """Or the first of which that cannot be told, as of most gates."""
        for name, own in self.taken.items():
            if name in others and (not own.is_as(others[name]) or (own.kind == "gate" and is_inexact(own.tensors[-1]))):
                return own
        return None


class Replay(_OfDecisions):
    """Takes the decisions of another pass, and notes the first that this one would have taken otherwise."""

    def __init__(self, taken: Mapping[Hashable, Taken]) -> None:
        super().__init__()
        self._taken = taken
        self.tipped: str | None = None  # the operator, and its module

    def operator(self, call: Call, proceed: Proceed) -> Any:
        taken = self._taken.get(self._names.of(call, self.progress.step)) if kind_of(call) else None
        if taken is None:
            return proceed(call)
        if taken.kind == "gate":
            return self._gate(call, proceed, taken.tensors[0].to(call.args[1].device, call.args[1].dtype))
        result = proceed(call)
        own = list(tensors_in(result))[-len(taken.tensors) :]
        kept = [copy_on(theirs, ours.device).to(ours.dtype) for ours, theirs in zip(own, taken.tensors, strict=True)]
        if taken.kind == "selection" and len(own) > 1:
            kept[0] = torch.where(own[1] == kept[1], own[0], kept[0])
        if taken.kind != "selection":
            self._note(call, own[0], kept[0])
        elif call.args[0].is_floating_point():
            self._note(call, own[-1], kept[-1])
        replaced = {
            id(o): o.copy_(k) if o.shape == k.shape and not o.is_quantized else k
            for o, k in zip(own, kept, strict=True)
        }
        return mapped(lambda value: replaced.get(id(value), value), result)

    def _gate(self, call: Call, proceed: Proceed, kept: Tensor) -> Any:
        replayed = call.with_argument(1, kept)
        if call.operator.name == "threshold_backward":
            replayed = replayed.with_argument(2, 0)
            if self.tipped or torch.equal(_is_let_through(call), kept.bool()):
                return proceed(replayed)
        if self.tipped is None and not call.operator.writes:
            self._note(call, proceed(call), proceed(replayed))
        return proceed(replayed)

    def _note(self, call: Call, own: Tensor, kept: Tensor) -> None:
        if self.tipped is None and not _is_same_step(own, kept):
            self.tipped = call.place


class SteadyOrder(Interceptor):
    """Breaks ties by position, where each device's top-k and sort would break them in its own way."""

    def wants(self, operator: Operator) -> bool:
        return operator.name in ("topk", "sort")

    def operator(self, call: Call, proceed: Proceed) -> Any:
        name = call.operator.name
        if name not in ("topk", "sort") or call.operator.writes or not kind_of(call) or not call.args[0].ndim:
            return proceed(call)
        values, dim = call.args[0], call.argument("dim")
        values = values.double() if values.is_floating_point() else values
        is_twin = values.is_floating_point() and not call.is_of_float64
        keys = values.float() if is_twin else values  # so that twins tie if they are equal but for their noise
        descending = call.argument("largest" if name == "topk" else "descending")
        order = keys.sort(stable=True, dim=dim, descending=descending).indices
        order = order.narrow(dim, 0, call.argument("k")).contiguous() if name == "topk" else order
        return values.gather(dim, order), order


def _is_let_through(call: Call) -> Tensor:
    return (call.args[1] <= call.args[2]).logical_not_()


def _is_same_step(own: Tensor, kept: Tensor) -> bool:
    """A step's own value, as that of a quantiser, is rounded in the pass that it was kept from."""
    if own.is_quantized:
        return torch.equal(own.int_repr(), kept.int_repr())
    if own.shape != kept.shape or not own.is_floating_point():
        return torch.equal(comparable(own), comparable(kept))
    first, second = (widened(comparable(each)) for each in (own, kept))
    return bool(torch.isclose(first, second, rtol=2**-20, atol=0, equal_nan=True).all())


def _signature(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return None if value.is_nested else value.shape
    return value if isinstance(value, (bool, int, float, str)) else None


def line_of(call: Call) -> Hashable:
    """The model's own line that made the call. A backward pass has none."""
    frame = call.frame
    while frame and (frame.f_code.co_filename.startswith(TORCH) or frame.f_code.co_name == "__torch_function__"):
        frame = frame.f_back
    return (
        None if frame is None or frame.f_code.co_filename.startswith(GM) else (frame.f_code.co_filename, frame.f_lineno)
    )
