"""Following each input and parameter through the operators of a pass, to see whether it reaches the result."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gm.run.kernels.routing import KernelCall
from gm.run.operators import Call
from gm.run.runner import Runner
from gm.run.steps.progress import Follower
from gm.run.stream import Launch, Proceed
from gm.schema import Site
from gm.tensors.kinds import is_dense
from gm.tensors.tree import tensors_in


class Uses(Follower):
    """Which sources each piece of memory was computed from, as the bits of a number."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._bits: dict[Site, int] = {}
        self._sources: dict[int, int] = {}
        self._used = 0
        self._is_over = False
        self._held: set[int] = set()  # the memory of all that the model has at the start
        self.has_left = False  # values have gone to NumPy or Python, which may round them
        self.is_lost = False  # values have gone a way that it cannot follow: through a file, a thread or DLPack

    def given(self, inputs: Mapping[str, Tensor]) -> None:
        for path, tensor in inputs.items():
            self._add(Site(role="input", name=path), tensor)

    def unused(self) -> set[Site]:
        return {source for source, bit in self._bits.items() if not bit & self._used}

    def settings(self) -> contextlib.AbstractContextManager[Any]:
        for name, parameter in parameters_of(self._runner).items():
            self._add(of_weight(name), parameter)
        self._held = set(map(_memory, self._runner.parts.all_tensors(self._runner.parts.reach())))
        return contextlib.nullcontext()

    def operator(self, call: Call, proceed: Proceed) -> Any:
        if self._is_all_used:
            return proceed(call)
        is_fresh = "lift_fresh" in call.operator.name  # as from `torch.tensor`, perhaps where a freed tensor was
        sources = 0 if call.operator.kind == "blank" or is_fresh else self._of(_effective(call))
        self.is_lost |= call.operator.name == "set" or not (is_fresh or self._knows(call.tensors()))
        result = proceed(call)
        made = [*tensors_in(result), *call.written()]
        if not made or self._is_over:  # a number, which Python may branch on, or a gradient that is an output
            self._used |= sources
        given = set() if is_fresh else set(map(_memory, call.tensors()))
        for memory in map(_memory, made):
            self._sources[memory] = sources | (self._sources.get(memory, 0) if memory in given else 0)
        return result

    def kernel(self, call: KernelCall, proceed: Launch) -> Any:
        """No operator shows what it reads, or which of its arguments it writes."""
        given, result = list(call.tensors().values()), proceed(call)
        sources = self._of(given)
        self._used |= sources if result is None else 0
        for memory in map(_memory, tensors_in(result)):
            self._sources[memory] = self._sources.get(memory, 0) | sources
        return result

    def forward_ends(self, value: Any) -> None:
        was_done = self._is_all_used
        self._used |= self._of(tensors_in(value))
        self.is_lost |= not was_done and not self._knows(tensors_in(value))

    def result(self, value: Any) -> None:
        self.forward_ends(value)
        self._is_over = True

    def escape(self, tensor: Tensor, module: str | None, *, is_copy: bool) -> Tensor:
        self.forward_ends(tensor)
        self.has_left = True
        return tensor

    def _add(self, source: Site, tensor: Tensor) -> None:
        bit = self._bits.setdefault(source, 1 << len(self._bits))
        self._sources[_memory(tensor)] = self._of([tensor]) | bit

    @property
    def _is_all_used(self) -> bool:
        return self._used + 1 == 1 << len(self._bits)

    def _knows(self, tensors: Iterable[Tensor]) -> bool:
        """Old torch hands over a number as a tensor."""
        return all(at in self._sources or at in self._held for at in (_memory(t) for t in tensors if t.ndim))

    def _of(self, tensors: Iterable[Tensor]) -> int:
        return functools.reduce(operator.or_, (self._sources.get(_memory(tensor), 0) for tensor in tensors), 0)


def of_weight(name: str) -> Site:
    return Site(role="update", name=name)


def parameters_of(runner: Runner) -> dict[str, Tensor]:
    return {name: t for name, t in runner.parts.state().items() if isinstance(t, torch.nn.Parameter) and _at(t)}


def _effective(call: Call) -> list[Tensor]:
    """A factor of zeros, as in a gate that starts closed, cuts the other one off."""
    places = (0, 1) if call.operator.name == "mul" else call.operator.factors
    factors = [call.args[place] for place in places] if len(places) == 2 and len(call.args) > max(places) else []
    zeros = [each for each in factors if isinstance(each, (Tensor, int, float)) and _is_zero(each)]
    cut = {id(each) for each in factors if zeros} - set(map(id, zeros))
    return [tensor for tensor in call.tensors() if id(tensor) not in cut]


def _is_zero(value: Tensor | float) -> bool:
    if not isinstance(value, Tensor):
        return value == 0
    if not _at(value) or value.element_size() == 1:
        return False
    return not (value.numel() and value.as_strided((), ())) and not value.any()  # the first element settles most


def _at(tensor: Tensor) -> int:
    return tensor.data_ptr() if type(tensor) in (Tensor, torch.nn.Parameter) and is_dense(tensor) else 0


def _memory(tensor: Tensor) -> int:
    """The same for all views of a tensor. Those without plain memory count as one."""
    return _at(tensor) and _at(tensor) - int(tensor.storage_offset()) * tensor.element_size()
