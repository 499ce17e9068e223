"""One call of an operator, and what kind of operator that is."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal

import torch
from torch import Tensor

from gm.environment.detect import TORCH_RELEASE
from gm.run.blame import theirs
from gm.tensors.tree import tensors_in

# view: shares its argument's memory. transfer: copies or casts. lookup: picks elements and rounds nothing.
# blank: its result does not come from any tensor's values. random: draws.
# collective: exchanges tensors among all ranks. arithmetic: all the others.
Kind = Literal["view", "transfer", "lookup", "blank", "random", "collective", "arithmetic"]

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("_unsafe_view", "set", "resize", "resize_as", "record_stream"), "view"),
    **dict.fromkeys(("_to_copy", "copy", "lift_fresh_copy", "_local_scalar_dense"), "transfer"),
    **dict.fromkeys(("clone", "embedding", "index", "index_select", "gather", "cat", "stack", "repeat"), "lookup"),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "zero", "fill"), "blank"),
    **dict.fromkeys(("full", "full_like", "new_full", "scalar_tensor"), "blank"),
}

# The operators that tensor cores run, with the places of their factors.
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_grouped_mm"), (0, 1)),
    **dict.fromkeys(("_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm"), (0, 1)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"), (1, 2)),
    **dict.fromkeys(("convolution", "_convolution", "deform_conv2d", "_cudnn_rnn"), (0, 1)),
    "convolution_backward": (0, 1, 2),
}
_TORCHS_OWN = (
    "aten",
    "prims",
    "quantized",
    "mkldnn",
    "profiler",
    "c10d",
    "c10d_functional",
    "_c10d_functional",
    "fsdp",
)
_KNOWN = (*_TORCHS_OWN, "torchvision", "quantized_decomposed")  # the `topk` of another library may do anything
_COLLECTIVE = re.compile(r"_?c10d\w*\.\w*(reduce|gather|scatter|broadcast|all_?to_?all)\w*")
_ATTENTION = re.compile(r"aten\._(scaled_dot_product_(flash|efficient|cudnn|fused)|flash|efficient)_attention\w*")
# Their results after the first are for their own backward pass, and may be left unwritten.
_WITH_WORKSPACE = ("log_sigmoid_forward", "_ctc_loss", "_cudnn_ctc_loss", "cudnn_batch_norm", "miopen_batch_norm")


@dataclass(frozen=True, eq=False)
class Operator:
    function: Callable[..., Any]
    name: str  # without namespace, overload or the underscore of an in-place form: `add`. Empty if it says nothing
    label: str  # for people: `aten.add_`
    code: str  # as Python: `torch.ops.aten.add_.Tensor`
    kind: Kind
    parameters: dict[str, Any]  # in order, with their defaults
    writes: tuple[str, ...] = ()  # the parameters that it changes in place
    factors: tuple[int, ...] = ()  # for a product, the places of what it multiplies
    results: int = 1
    makes: bool = True  # it returns a tensor that is none of its arguments
    is_attention: bool = False  # one of torch's fused kernels, forward or backward
    only_views: bool = False  # one of torch's that gives other strides to the same numbers, and changes nothing
    is_pointwise: bool = False  # its result is laid out as its arguments are, whatever their dtype
    for_numbers: Callable[..., Any] | None = None  # old torch hands a mode a number where it then wants a tensor

    @functools.cached_property
    def is_torchs(self) -> bool:
        return self.label.startswith("aten.")

    @functools.cached_property
    def is_foreign(self) -> bool:
        """Whether another library has registered it."""
        return self.label.partition(".")[0] not in _TORCHS_OWN

    @functools.cached_property
    def is_backward(self) -> bool:
        return "backward" in self.label

    @functools.cached_property
    def places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.parameters)}

    @functools.cached_property
    def may_take_dtype(self) -> bool:
        return not self.is_torchs or any("type" in name for name in self.parameters)

    @functools.cached_property
    def keeps_statistics(self) -> bool:
        """A batch norm updates its own without saying so."""
        return "batch_norm" in self.name and not self.is_backward


@dataclass(slots=True)
class Call:
    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    module: str | None = None  # the innermost that is running, or whose gradient is being computed
    frame: FrameType | None = None  # of the Python code that made the call
    enter: Callable[[Call], Any] | None = None  # runs a call so that the operators inside it are part of the stream
    has_gradient: bool = False  # its first argument needs one, which that argument's twin does not say
    reads_bits: bool = False  # an argument is floating-point memory that is viewed as integers
    in_kernel: bool = False  # it is made by a kernel that has a formula, forward or backward
    is_of_float64: bool = False  # its first argument is so in the model too, and not only as a twin
    _tensors: list[Tensor] | None = None

    @property
    def place(self) -> str:
        """For people: `aten.topk in router`."""
        return " in ".join(filter(None, [self.operator.label, self.module]))

    def run(self) -> Any:
        takes_number = self.operator.for_numbers and not isinstance(self.args[1], Tensor)
        function: Any = self.operator.for_numbers if takes_number else self.operator.function
        return theirs(function, *self.args, **self.kwargs)

    def tensors(self) -> list[Tensor]:
        if self._tensors is None:
            found = self._tensors = []
            for value in (*self.args, *self.kwargs.values()) if self.kwargs else self.args:
                if isinstance(value, Tensor):
                    found.append(value)
                elif isinstance(value, (list, tuple)):
                    found += [item for item in value if isinstance(item, Tensor)]
        return self._tensors

    def argument(self, name: str) -> Any:
        if name in self.kwargs or name not in self.operator.parameters:
            return self.kwargs.get(name)
        place = self.operator.places[name]
        return self.args[place] if place < len(self.args) else self.operator.parameters[name]

    def written(self) -> list[Tensor]:
        names = self.operator.writes
        if self.operator.keeps_statistics and self.argument("training"):
            names = tuple(dict.fromkeys((*names, "running_mean", "running_var")))
        return [tensor for name in names for tensor in tensors_in(self.argument(name))] if names else []

    def results_of(self, result: Any) -> list[Tensor]:
        """The tensors that hold what the call computed."""
        operator, tensors = self.operator, tensors_in(result)
        if operator.name in _WITH_WORKSPACE or (operator.is_attention and not operator.is_backward):
            return tensors[:1]
        return tensors + [each for each in self.written() if not any(each is other for other in tensors)]

    def with_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        marks = self.has_gradient, self.reads_bits, self.in_kernel, self.is_of_float64
        return Call(self.operator, args, kwargs, self.module, self.frame, self.enter, *marks)

    def with_argument(self, place: int, value: Any) -> Call:
        return self.with_arguments((*self.args[:place], value, *self.args[place + 1 :]), self.kwargs)

    def map(self, change: Callable[[Any], Any]) -> Call:
        """An operator's arguments nest no deeper than a list."""

        def changed(value: Any) -> Any:
            return [change(item) for item in value] if isinstance(value, (list, tuple)) else change(value)

        kwargs = {name: changed(value) for name, value in self.kwargs.items()} if self.kwargs else self.kwargs
        return self.with_arguments(tuple(map(changed, self.args)), kwargs)

    def with_tensors(self, others: Mapping[int, Tensor]) -> Call:
        """`others` stand in for the arguments whose identities are their keys."""
        if not others:
            return self
        if self.kwargs or list in map(type, self.args) or tuple in map(type, self.args):
            return self.map(lambda value: others.get(id(value), value))
        return self.with_arguments(tuple(map(others.get, map(id, self.args), self.args)), self.kwargs)

    def with_copies_to_write(self) -> Call:
        """The call on copies of the tensors that it writes into."""
        return self.with_tensors({id(tensor): tensor.clone() for tensor in self.written()})


def described(value: Any) -> Any:
    """An argument without a tensor's values."""
    return (value.dtype, value.device, value.shape, value.stride()) if isinstance(value, Tensor) else value


@functools.cache
def operator_of(overload: Any) -> Operator:
    schema, spelled = overload._schema, str(overload.overloadpacket.__name__)
    label = str(overload.overloadpacket)
    is_known = label.partition(".")[0] in _KNOWN
    name = (spelled if spelled.endswith("__") else spelled.removesuffix("_")) if is_known else ""
    writes = tuple(
        argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write
    )
    is_attention, kind = bool(_ATTENTION.fullmatch(label)), _kind(overload, name, bool(writes))
    if kind == "collective" and label.startswith("c10d."):  # their schemas do not say so
        writes = (schema.arguments[0].name,)
    parameters = {argument.name: argument.default_value for argument in schema.arguments}
    is_other_memory = name in ("lift_fresh", "record_stream") or "dtype" in parameters
    takes_one = sum("Tensor" in str(argument.type) for argument in schema.arguments) == 1
    return Operator(
        overload,
        name,
        label,
        f"torch.ops.{overload}",
        kind,
        parameters,
        writes,
        (0, 1, 2) if is_attention else _PRODUCTS.get(name, ()),
        len(schema.returns),
        any("Tensor" in str(each.type) and not each.alias_info for each in schema.returns),
        is_attention,
        kind == "view" and label.startswith("aten.") and not writes and not is_other_memory and takes_one,
        label.startswith("aten.") and getattr(torch.Tag, "pointwise", None) in overload.tags,
        getattr(overload.overloadpacket, "Scalar", None) if _takes_wrapped_number(schema) else None,
    )


def _takes_wrapped_number(schema: Any) -> bool:
    names = [argument.name for argument in schema.arguments]
    return TORCH_RELEASE < (2, 1) and schema.overload_name == "Tensor" and names == ["self", "other"]


def _kind(overload: Any, name: str, writes: bool) -> Kind:
    if name in _KINDS:
        return _KINDS[name]
    if "c10d" in (label := str(overload.overloadpacket)):  # the others wait, or hand over a tensor as it is
        return "collective" if _COLLECTIVE.fullmatch(label) else "view"
    if "empty" in name:
        return "blank"
    if torch.Tag.inplace_view in overload.tags or (not writes and any(r.alias_info for r in overload._schema.returns)):
        return "view"
    may_draw = any(word in label for word in ("attention", "rnn", "lstm", "gru"))  # only with dropout
    return "random" if torch.Tag.nondeterministic_seeded in overload.tags and not may_draw else "arithmetic"
