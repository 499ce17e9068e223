"""One call of an operator, and what kind of operator that is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal

import torch
from torch import Tensor

from gm.schema import Phase
from gm.tensors.tree import mapped, tensors_in

# view: shares its argument's memory. transfer: copies or casts. lookup: picks elements and rounds nothing.
# blank: its result does not come from any tensor's values. random: draws. arithmetic: all the others.
Kind = Literal["view", "transfer", "lookup", "blank", "random", "arithmetic"]

ATTENTION = "scaled_dot_product_attention"
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("_unsafe_view", "set", "resize", "resize_as", "record_stream"), "view"),
    **dict.fromkeys(("_to_copy", "to", "copy", "lift_fresh", "lift_fresh_copy", "_local_scalar_dense"), "transfer"),
    **dict.fromkeys(("clone", "embedding", "index", "index_select", "gather", "cat", "stack", "repeat"), "lookup"),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "zero", "fill"), "blank"),
    **dict.fromkeys(("full", "full_like", "new_full", "scalar_tensor"), "blank"),
}

# The operators that tensor cores run, with the places of their factors. Composite ones such as `linear` arrive whole
# only under inference mode.
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "matmul", "linear", "_grouped_mm"), (0, 1)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"), (1, 2)),
    **dict.fromkeys(("convolution", "_convolution", "conv1d", "conv2d", "conv3d", "deform_conv2d"), (0, 1)),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "_cudnn_rnn"), (0, 1)),
    "convolution_backward": (0, 1, 2),
}


@dataclass(frozen=True, eq=False)
class Operator:
    function: Callable[..., Any]
    name: str  # without namespace, overload or the underscore of an in-place form: `add`
    label: str  # for people: `aten.add_`
    code: str  # as Python: `torch.ops.aten.add_.Tensor`
    kind: Kind
    parameters: dict[str, Any]  # in order, with their defaults
    writes: tuple[str, ...] = ()  # the parameters that it changes in place
    factors: tuple[int, ...] = ()  # for a product, the places of what it multiplies

    @property
    def is_backward(self) -> bool:
        return "backward" in self.name


@dataclass(slots=True)
class Call:
    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    module: str | None = None  # the innermost that is running, or whose gradient is being computed
    frame: FrameType | None = None  # of the Python code that made the call
    within_attention: bool = False
    moment: tuple[int, Phase] | None = None  # in a run: the step and its phase

    @property
    def place(self) -> str:
        """For people: `aten.topk in router`."""
        return " in ".join(filter(None, [self.operator.label, self.module]))

    def run(self) -> Any:
        return self.operator.function(*self.args, **self.kwargs)

    def tensors(self) -> list[Tensor]:
        return [*tensors_in(self.args), *tensors_in(self.kwargs)]

    def argument(self, name: str) -> Any:
        if name in self.kwargs or name not in self.operator.parameters:
            return self.kwargs.get(name)
        place = list(self.operator.parameters).index(name)
        return self.args[place] if place < len(self.args) else self.operator.parameters[name]

    def written(self) -> list[Tensor]:
        return [tensor for name in self.operator.writes for tensor in tensors_in(self.argument(name))]

    def results_of(self, result: Any) -> list[Tensor]:
        """The tensors that hold what the call computed. A forward kernel's results after the first are workspace."""
        tensors = list(tensors_in(result)) or self.written()
        return tensors if self.operator.is_backward or not isinstance(result, tuple) else tensors[:1]

    def with_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return Call(self.operator, args, kwargs, self.module, self.frame, self.within_attention, self.moment)

    def with_argument(self, place: int, value: Any) -> Call:
        return self.with_arguments((*self.args[:place], value, *self.args[place + 1 :]), self.kwargs)

    def map(self, change: Callable[[Any], Any]) -> Call:
        return self.with_arguments(mapped(change, self.args), mapped(change, self.kwargs))

    def cloned(self) -> Call:
        """The call on copies of its tensors, which it may write into."""
        return self.map(lambda value: value.clone() if isinstance(value, Tensor) else value)


@functools.cache
def operator_of(overload: Any) -> Operator:
    schema, spelled = overload._schema, str(overload.overloadpacket.__name__)
    name = spelled if spelled.endswith("__") else spelled.removesuffix("_")
    writes = tuple(
        argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write
    )
    return Operator(
        overload,
        name,
        str(overload.overloadpacket),
        f"torch.ops.{overload}",
        _kind(overload, name, bool(writes)),
        {argument.name: argument.default_value for argument in schema.arguments},
        writes,
        (0, 1, 2) if "scaled_dot_product" in name else _PRODUCTS.get(name, ()),
    )


@functools.cache
def attention_operator(function: Callable[..., Any]) -> Operator:
    """Attention as one operator. Its kernels differ by device and dtype, and most have no float64 form."""
    defaults = dict(query=None, key=None, value=None, attn_mask=None, dropout_p=0.0, is_causal=False)  # noqa: C408
    return Operator(function, ATTENTION, ATTENTION, f"torch.nn.functional.{ATTENTION}", "arithmetic", defaults)


def _kind(overload: Any, name: str, writes: bool) -> Kind:
    if name in _KINDS:
        return _KINDS[name]
    if "empty" in name:
        return "blank"
    if torch.Tag.inplace_view in overload.tags or (not writes and any(r.alias_info for r in overload._schema.returns)):
        return "view"
    may_draw = any(word in name for word in ("attention", "rnn", "lstm", "gru"))  # only with dropout
    return "random" if torch.Tag.nondeterministic_seeded in overload.tags and not may_draw else "arithmetic"
