"""The exact result of an operator: by its formula if it has one, else by its own kernel in float64."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from gm.run.blame import Unavailable, brief, is_theirs
from gm.run.formulas import formula_of, piece_of
from gm.run.nudge import Nudge
from gm.run.operators import Call, Operator
from gm.run.settings import by_default
from gm.run.stream import Interceptor, Proceed
from gm.tensors.kinds import SIXTEEN_BITS, WIDE, WIDER, has_memory, is_dense, is_inexact, is_narrow, without_repeats
from gm.tensors.storages import ByStorage
from gm.tensors.tree import mapped, tensors_in

# These make the constants that other code keeps in a float32 table: frequencies, windows and scales.
_CONSTANT_MAKERS = frozenset(("div", "pow", "exp", "log", "sqrt", "rsqrt", "reciprocal", "sin", "cos", "linspace"))

_IN_FLOAT64: set[tuple[Operator, torch.device]] = set()  # those that write, and have done so in float64


class NoKernel(Unavailable):
    """An operator has no formula, and takes neither float64 nor float32."""


class Exact(Interceptor):
    """Widens an operator's arguments as it is called, so that one call of a model makes no copy of its weights.

    The tensors that a call writes into have to be wide already.
    """

    def __init__(self, nudge: Nudge | None = None, *, prefers_formulas: bool = False) -> None:
        """The CPU's attention takes float64, and is faster than its formula. But it cannot be its own judge."""
        self._nudge, self._prefers_formulas = nudge, prefers_formulas
        self._constants = ByStorage[dict[Hashable, Tensor | None]]()  # by view. None after its first use
        self._keeps_at_once = self.has_reused = False
        self.in_float32: set[str] = set()  # operators that have no float64 kernel

    def widen(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return WIDER.get(value, value)
        if not is_narrow(value):
            return value
        wide = self._kept(value)
        return self._widened_anew(value) if wide is None else wide

    @contextlib.contextmanager
    def keeping(self, weights: Iterable[Tensor], *, at_once: bool = False) -> Iterator[None]:
        """These do not change. They stay widened once they are used again, as in decoding, or `at_once`."""
        self._keeps_at_once = at_once
        for weight in filter(has_memory, weights):
            self._constants.set(weight, {})
        try:
            yield
        finally:
            self._constants = ByStorage()

    def _kept(self, value: Tensor) -> Tensor | None:
        views = self._constants.get(value) if self._constants and has_memory(value) else None
        if views is None:
            return None
        view = value.storage_offset(), value.shape, value.stride(), value.dtype, value.is_conj(), value.is_neg()
        if (wide := views.get(view)) is None:
            self.has_reused |= view in views
            wide = views[view] = self._widened_anew(value) if self._keeps_at_once or view in views else None
        return wide

    def _widened_anew(self, value: Tensor) -> Tensor:
        held = without_repeats(value)
        wide = held.to(dtype=WIDER[value.dtype])
        wide = self._nudge(wide) if self._nudge else wide
        return wide if held is value else wide.expand(value.shape)

    def moved(self, tensor: Tensor) -> Tensor:
        """Widened, and nudged also if it was wide already."""
        return self._nudge(tensor.clone()) if self._nudge and not is_narrow(tensor) else self.widen(tensor)

    def operator(self, call: Call, proceed: Proceed) -> Any:
        operator = call.operator
        if operator.kind == "view":
            return proceed(call)
        if operator.kind == "lookup" and isinstance(call.args[0], Tensor) and not operator.writes:
            return self.widen(proceed(call))  # one row of a table needs no more than that
        if operator.name in ("mm", "addmm") and not operator.writes and _is_large(call.args[operator.factors[1]]):
            if (wide := self._kept(call.args[operator.factors[1]])) is None:
                return self._by_columns(call, proceed)
            call = call.with_argument(operator.factors[1], wide)
        if (formula := formula_of(call)) and (self._prefers_formulas or not _is_cpus_attention(operator)):
            return formula(call, self.widen)
        result = self._widest(call, proceed)
        if self._nudge and operator.name in _CONSTANT_MAKERS and is_inexact(result):
            self._nudge(result)
        return result

    def _widest(self, call: Call, proceed: Proceed) -> Any:
        if "half_to_float" in call.operator.parameters:
            call = call.with_argument(2, False)
        if call.operator.label not in self.in_float32:
            written = call.written()
            kernel = (call.operator, written[0].device) if written else None
            untried = written if kernel and kernel not in _IN_FLOAT64 else ()
            before = [(each, each.clone()) for each in untried if has_memory(each) and all(each.stride())]
            try:
                result = self._widened(call, _attempt(self._wide(call), proceed))
            except NoKernel:
                for tensor, values in before:  # a kernel may write, and then raise
                    tensor.copy_(values)
                if call.operator.kind == "random":
                    raise
            else:
                if kernel and call.operator.is_torchs:
                    _IN_FLOAT64.add(kernel)
                return result
        single = call.map(lambda value: _single(self.widen(value) if self._nudge else value))
        result = _attempt(single, proceed)
        self.in_float32.add(call.operator.label)
        originals = {id(copy): own.copy_(copy) for own, copy in zip(call.written(), single.written(), strict=True)}
        return self._widened(call, mapped(lambda value: originals.get(id(value), value), result))

    def _wide(self, call: Call) -> Call:
        if call.operator.may_take_dtype:
            return call.map(self.widen)
        return call.with_tensors({id(each): self.widen(each) for each in call.tensors() if each.dtype in WIDER})

    def _widened(self, call: Call, result: Any) -> Any:
        if type(result) is Tensor and result.dtype not in WIDER:
            return result
        if any(tensor.dtype in SIXTEEN_BITS and tensor.numel() for tensor in tensors_in(result)):
            raise NoKernel(f"{call.place} rounds its result to 16 bits")
        return mapped(self.widen, result)

    def _by_columns(self, call: Call, proceed: Proceed) -> Tensor:
        place = call.operator.factors[1]
        weight, call = call.args[place], call.with_argument(place - 1, self.widen(call.args[place - 1]))
        width, results = max(1, piece_of(weight) // len(weight)), []
        for start in range(0, weight.shape[1], width):
            piece = call.with_argument(place, weight[:, start : start + width])
            if call.operator.name == "addmm" and call.args[0].shape[-1:] == weight.shape[1:]:
                piece = piece.with_argument(0, call.args[0][..., start : start + width])
            results.append(self._widest(piece, proceed))
        return torch.cat(results, 1)


def _is_cpus_attention(operator: Operator) -> bool:
    return operator.is_attention and "for_cpu" in operator.name


def _attempt(call: Call, proceed: Proceed) -> Any:
    """A kernel may refuse a dtype with any error. Running out of memory says nothing of the dtype."""
    try:
        if (call.args and is_inexact(call.args[0])) or any(map(is_inexact, call.tensors())):
            return proceed(call)
        with by_default(torch.float64):
            return proceed(call)
    except Exception as error:
        if not is_theirs(error) or isinstance(error, MemoryError) or _is_out_of_memory(error):
            raise
        raise NoKernel(f"{call.place} has no kernel with more bits ({brief(error)})") from error


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.cuda.OutOfMemoryError) or "allocate memory" in str(error)


def _single(value: Any) -> Any:
    dtype = value.dtype if isinstance(value, Tensor) else value
    if not isinstance(dtype, torch.dtype) or (dtype not in WIDER and dtype not in WIDE):
        return value
    single = torch.complex64 if dtype.is_complex else torch.float32
    return value.to(single) if isinstance(value, Tensor) else single


def _is_large(weight: Tensor) -> bool:
    return weight.dtype in WIDER and weight.numel() > piece_of(weight) and is_dense(weight)
