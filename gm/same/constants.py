"""Weights and tables that one side holds rounded to 16 bits, and the other side does not.

That rounding is noise, although twins cannot skip it. Left in, it would hide any fault below half a percent. So each
rounding is either repeated on the other side, or undone by the operator that reads it.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gm.compare.outputs import Outputs
from gm.environment.memory import fits
from gm.limits import FLOAT32_UNIT
from gm.run.nudge import Nudge
from gm.run.operators import Call
from gm.run.placement import placed
from gm.run.runner import Context
from gm.run.stream import Interceptor, Proceed
from gm.same.side import Side
from gm.tensors.blocks import some_of
from gm.tensors.kinds import SIXTEEN_BITS, has_memory, unit_of, without_repeats
from gm.tensors.moments import gaps, moments_of
from gm.tensors.storages import ByStorage, storage_of
from gm.tensors.tree import mapped, tensors_in

_EQUAL = 1e-8  # of their averages: float32's constants move them by less, and a fault of 1e-5 by more

_MARGIN = 2  # times a nudge by one rounding, which is 1.4 to 2 times what a real rounding does
_DEVIATIONS = 5  # of a gain: chance goes beyond them once in a million
_TABLE = 1 << 20  # elements: a larger tensor is a weight, and no table that the other side would compute


@dataclass(frozen=True)
class Reference:
    """A side in float64."""

    side: Side
    change: Callable[[Tensor], Tensor] | None = None  # of the tensors that it holds
    helpers: tuple[Interceptor, ...] = ()

    @functools.cached_property
    def outputs(self) -> Outputs:
        return self.run() if self.change or self.helpers else self.side.exact

    def run(self, within: Sequence[Context] = (), nudge: Nudge | None = None) -> Outputs:
        with placed(self.side.runner.parts, None, self.change):
            return self.side.float64.again([*within, *self.helpers], nudge)

    @property
    def undone(self) -> int:
        """After a pass: how many roundings it has undone."""
        return sum(each.count for each in self.helpers if isinstance(each, _Undoing))


def reconciled(actual: Side, expected: Side) -> Iterator[tuple[Reference, Reference]]:
    """Ways to take out the rounding of the 16-bit tensors that only one side holds."""
    if "none" in (actual.sight, expected.sight) or max(actual.unit, expected.unit) == FLOAT32_UNIT:
        return
    own = unshared(actual, expected), unshared(expected, actual)
    if not any(own):
        return
    first, second = _rounded(actual, expected, own[1]), _rounded(expected, actual, own[0])
    yield first, second
    if own[0]:
        yield _undoing(first, second, own[0]), second
    if own[1]:
        yield first, _undoing(second, first, own[1])


def _held(side: Side) -> list[Tensor]:
    tensors = side.runner.parts.all_tensors(side.runner.reach)
    return [each for each in tensors if each.is_floating_point() and has_memory(each) and each.numel()]


def unshared(side: Side, other: Side) -> list[Tensor]:
    """Its 16-bit tensors whose values no tensor of the other side has."""
    theirs = np.array([moments_of(each).averages for each in _held(other)]).reshape(-1, 4)
    side.float64.again([found := _Constants(_held(side))])
    short = (each for each in (*_held(side), *found.others.values()) if each.dtype in SIXTEEN_BITS)
    return [each for each in short if gaps(moments_of(each).averages, theirs).min(initial=1) > _EQUAL]


class _Constants(Interceptor):
    """Finds the 16-bit tensors that a pass reads without a twin and that the model does not hold, as from a cache."""

    def __init__(self, held: Sequence[Tensor]) -> None:
        self._held, self.others = {storage_of(each).data_ptr() for each in held}, dict[int, Tensor]()

    def operator(self, call: Call, proceed: Proceed) -> Any:
        for tensor in (each for each in call.tensors() if each.dtype in SIXTEEN_BITS and has_memory(each)):
            if tensor.numel() and storage_of(tensor).data_ptr() not in self._held and call.operator.kind != "view":
                self.others[tensor.data_ptr()] = tensor
        return proceed(call)


def _rounded(side: Side, other: Side, short: Sequence[Tensor]) -> Reference:
    """With its weights, and the tables that it computes, rounded where the other side holds them so in `short`."""
    if not short:
        return Reference(side)
    tables, dtype = _Tables(short), max(short, key=Tensor.numel).dtype
    wide = [each for each in _held(other) if each.element_size() > 2]
    has_weights = any(isinstance(each, nn.Parameter) for each in short)
    changed = {}
    for tensor in (each for each in _held(side) if each.element_size() > 2):
        some = some_of(tensor).float().cpu()
        is_held = any(torch.isin(some, each.detach().float().cpu()).all() for each in wide)
        to = dtype if isinstance(tensor, nn.Parameter) and has_weights else tables.dtype_of(tensor.detach())
        if to and not is_held:
            changed[tensor.data_ptr()] = to

    def change(data: Tensor) -> Tensor:
        is_rounded = has_memory(data) and data.data_ptr() in changed and data.is_floating_point()
        return data.to(changed[data.data_ptr()]).to(data.dtype) if is_rounded else data

    return Reference(side, change if changed else None, (tables,))


class _Tables(Interceptor):
    """Rounds each result that then has the very values of one of these tensors, or of its first rows."""

    def __init__(self, short: Sequence[Tensor]) -> None:
        small = (each.detach().cpu() for each in short if each.numel() <= _TABLE and not isinstance(each, nn.Parameter))
        self._tables = [(each.dtype, each.double().unique(), each) for each in small]

    def dtype_of(self, tensor: Tensor) -> torch.dtype | None:
        if not 0 < tensor.numel() <= _TABLE:
            return None
        some = some_of(tensor)
        for dtype, values, table in self._tables:
            if not torch.isin(some.to(dtype).double().cpu(), values).all():
                continue
            own = tensor.to(dtype).double().cpu().unique()
            rows = (table[:count] for count in set(tensor.shape) if table.ndim > 1 and 1 < count < len(table))
            if torch.equal(own, values) or any(torch.equal(own, each.double().unique()) for each in rows):
                return dtype
        return None

    def operator(self, call: Call, proceed: Proceed) -> Any:
        result = proceed(call)
        if self._tables and call.operator.kind == "arithmetic" and _is_twin(result) and not call.operator.writes:
            dtype = self.dtype_of(result)
            return result.to(dtype).double() if dtype else result
        return result


class _Result(NamedTuple):
    values: Tensor
    made_by: tuple[Any, ...]


class _Results(Interceptor):
    """Keeps all that a pass computes, as far as memory allows."""

    def __init__(self) -> None:
        self.by_count: dict[int, list[_Result]] = defaultdict(list)
        self.averages: list[Any] = []

    def operator(self, call: Call, proceed: Proceed) -> Any:
        self.averages += [moments_of(each).averages for each in call.tensors() if _is_twin(each)]
        result = proceed(call)
        for tensor in filter(_is_twin, call.results_of(result)[:1]) if call.operator.kind != "view" else ():
            if fits(_TABLE * 1024 + 8 * tensor.numel(), tensor.device):
                self.by_count[tensor.numel()].append(_Result(tensor.flatten().clone(), _making(call)))
        return result


class _Undoing(Interceptor):
    """An operator that reads such a tensor, and otherwise only what both sides have, gives the other side's result.

    That must be no further off than the rounding explains, as after merging an adapter or folding a norm.
    """

    def __init__(self, short: Sequence[Tensor], results: _Results) -> None:
        self._short, self._results, self.count = ByStorage[bool](), results, 0
        self._averages = np.array(results.averages).reshape(-1, 4)
        for tensor in short:
            self._short.set(tensor, True)

    def operator(self, call: Call, proceed: Proceed) -> Any:
        result = proceed(call)
        own = next(iter(tensors_in(result)), None)
        rounded = [each for each in call.tensors() if has_memory(each) and self._short.get(each)]
        if not rounded or own is None or not _is_twin(own) or call.operator.writes or call.operator.kind == "view":
            return result
        given = (moments_of(each).averages for each in call.tensors() if _is_twin(each))
        if any(gaps(each, self._averages).min(initial=1) > _EQUAL for each in given):
            return result
        flat = own.flatten()
        others = [
            each.values.to(flat.device) for each in self._results.by_count[len(flat)] if each.made_by != _making(call)
        ]
        nearest = min(others, key=lambda each: float((each - flat).norm().nan_to_num(math.inf)), default=None)
        if nearest is None or not (nearest - flat).norm() > _EQUAL * flat.norm():
            return result
        moved = {
            id(each): Nudge(0, unit_of(each.dtype), spares_round=False)(each.double().contiguous()) for each in rounded
        }
        noise = (tensors_in(proceed(call.with_tensors(moved)))[0] - own).norm()
        chances = min(max(map(Tensor.numel, rounded)), max(max(each.shape, default=1) for each in rounded), len(flat))
        error = nearest - flat
        if error.norm() > _MARGIN * noise or (error @ flat).abs() > _DEVIATIONS * noise * flat.norm() / chances**0.5:
            return result
        self.count += 1
        return mapped(lambda value: own.copy_(nearest.view(own.shape)) if value is own else value, result)


def _undoing(reference: Reference, other: Reference, short: Sequence[Tensor]) -> Reference:
    other.run([results := _Results()])
    return replace(reference, helpers=(*reference.helpers, _Undoing(short, results)))


def _making(call: Call) -> tuple[Any, ...]:
    """Where the other side makes the same call with other 16-bit values, its weights are simply others."""
    short = (without_repeats(each) for each in call.tensors() if has_memory(each) and each.dtype in SIXTEEN_BITS)
    return call.operator.name or call.operator.label, *((each.dtype, each.numel()) for each in short)


def _is_twin(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float64 and has_memory(value) and value.numel() > 0
