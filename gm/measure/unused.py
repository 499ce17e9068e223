"""The inputs and modules that no output depends on, and that a case therefore does not check.

One pass follows each of them through the operators. The model is given no other values, since those could break what it
takes for granted: a floating-point tensor may hold indices, and an integer one offsets.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gm.compare.comparators.base import tensors_of
from gm.compare.outputs import Outputs
from gm.environment.flags import Flags
from gm.judge.errors import error_at_most
from gm.measure.probes.nudge import nudged_copy
from gm.run.blame import Unavailable
from gm.run.float64 import Float64
from gm.run.kernels.routing import KernelCall
from gm.run.nudge import LAST_BIT, Nudge
from gm.run.operators import Call
from gm.run.runner import Context, Runner
from gm.run.steps.progress import FirstSteps, Follower
from gm.run.stream import Launch, Proceed
from gm.run.trace.prints import StepOutputs
from gm.schema import Site
from gm.tensors.kinds import comparable, is_dense, is_inexact
from gm.tensors.tree import tensors_in

_NAMES_SHOWN = 5
_MOVED = 0.25  # of an output's elements: last bits of the inputs move over half of those of a healthy model
_FAINT = 1e-5  # of its size: what an output would move by if the inputs doubled. float32 hardly shows that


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

    def add(self, source: Site, tensor: Tensor) -> Tensor:
        bit = self._bits.setdefault(source, 1 << len(self._bits))
        self._sources[_memory(tensor)] = self._of([tensor]) | bit
        return tensor

    def of_input(self, path: str, tensor: Tensor) -> Tensor:
        """The pass has to hand it each input."""
        return self.add(Site(role="input", name=path), tensor)

    def unused(self) -> set[Site]:
        return {source for source, bit in self._bits.items() if not bit & self._used}

    def settings(self) -> contextlib.AbstractContextManager[Any]:
        for name, parameter in _parameters(self._runner).items():
            self.add(_of_weight(name), parameter)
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

    @property
    def _is_all_used(self) -> bool:
        return self._used + 1 == 1 << len(self._bits)

    def _knows(self, tensors: Iterable[Tensor]) -> bool:
        """Old torch hands over a number as a tensor."""
        return all(at in self._sources or at in self._held for at in (_memory(t) for t in tensors if t.ndim))

    def _of(self, tensors: Iterable[Tensor]) -> int:
        return functools.reduce(operator.or_, (self._sources.get(_memory(tensor), 0) for tensor in tensors), 0)


def unused_warnings(
    float64: Float64, flags: Flags, device: torch.device, real: Outputs, uses: Uses | None
) -> list[str]:
    """`real` is the result under those flags. `uses` has followed a whole pass already."""
    runner, run = float64.runner, float64.run()
    inputs = {Site(role="input", name=path) for path, tensor in runner.inputs.tensors().items() if _varies(tensor)}
    if run.unseen or run.replaced or not (inputs or _parameters(runner)):
        return []
    flow = uses or _followed(runner, flags, device, [FirstSteps(1)])
    if runner.is_run and flow.unused():
        flow = _followed(runner, flags, device, [])
    if flow.is_lost:
        return []
    prints = run.outputs.prints if isinstance(run.outputs, StepOutputs) else None
    updated = {_of_weight(column.name) for column in prints.columns if column.kind == "update"} if prints else set()
    is_numb = (
        inputs and not flow.has_left and _is_numb(float64, functools.partial(runner.again, flags, device=device), real)
    )
    found = (flow.unused() - updated) | (inputs if is_numb else set())
    return _warnings(
        sorted(each.name for each in found & inputs), bool(inputs) and inputs <= found, _whole_modules(runner, found)
    )


def _followed(runner: Runner, flags: Flags, device: torch.device, within: Sequence[Context]) -> Uses:
    flow = Uses(runner)
    runner.again(flags, device=device, within=[*within, flow], change=flow.of_input)
    return flow


def _is_numb(float64: Float64, again: Callable[..., Outputs], real: Outputs) -> bool:
    """Whether the inputs reach the outputs, but too faintly to matter. Their last bits show that, in float64."""
    run, given = float64.run(), float64.runner.inputs.tensors().values()
    can_move = all(each.dtype == torch.float32 and is_dense(each) and bool(each.mul(8).frac().any()) for each in given)
    if not can_move or float64.runner.is_run or run.decisions.taken or run.in_float32:
        return False
    try:
        if _has_mostly_moved(again(change=lambda _, tensor: nudged_copy(tensor, 0)), real):  # which is far quicker
            return False
        moved = float64.with_inputs_moved(Nudge(0))
    except Unavailable:
        return False
    for output in run.outputs:
        theirs = tensors_of(moved.by_path[output.path].fields) if output.path in moved.by_path else {}
        for field, own in tensors_of(output.fields).items():
            if own.dtype != torch.float64 or field not in theirs or theirs[field].shape != own.shape:
                return False
            if own.numel() and not error_at_most(theirs[field], own)[0] <= _FAINT * LAST_BIT:
                return False
    return True


def _has_mostly_moved(moved: Outputs, real: Outputs) -> bool:
    """Whether a large share of some float32 output has other bits. A faint change tips few roundings."""
    pairs = (
        (own, tensors_of(moved.by_path[output.path].fields).get(field))
        for output in real
        if output.path in moved.by_path
        for field, own in tensors_of(output.fields).items()
    )
    alike = ((own, other) for own, other in pairs if other is not None and other.shape == own.shape)
    return any(
        own.dtype == torch.float32 and int(((own - other).abs() > 0).sum()) > _MOVED * own.numel()
        for own, other in alike
    )


def _warnings(inputs: Sequence[str], are_all: bool, modules: Sequence[str]) -> list[str]:
    found = []
    if are_all:
        found.append("The output does not depend on the input, so this case checks little. Try gm.seeded.")
    elif inputs:
        names = _listed("input", inputs)
        found.append(f"The output does not depend on {names}. Check that the model is given what it expects.")
    if modules:
        remedy = "Return what is computed there, or use gm.seeded if weights of zero cut it off."
        names = f"the parameters of {_listed('module', modules)}"
        found.append(f"The output does not depend on {names}, so a fault there would pass. {remedy}")
    return found


def _listed(kind: str, names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
    return f"the {kind}{'s' * (len(names) > 1)} {', '.join(names[:_NAMES_SHOWN])}{more}"


def _whole_modules(runner: Runner, unused: Collection[Site]) -> list[str]:
    """The outermost modules that have parameters, and none that is used."""
    idle, found = (
        {id(each) for name, each in _parameters(runner).items() if _of_weight(name) in unused},
        dict[str, None](),
    )
    for name, module in runner.parts.modules().items() if idle else ():
        own = set(map(id, module.parameters()))
        if own and own <= idle and not any(outer in found for outer in _outer_names(name)):
            found[name] = None
    return [runner.parts.label(name) or name for name in found]


def _outer_names(name: str) -> list[str]:
    return ["", *(name[:at] for at, letter in enumerate(name) if letter == ".")]


def _of_weight(name: str) -> Site:
    return Site(role="update", name=name)


def _parameters(runner: Runner) -> dict[str, Tensor]:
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
    return bool(_at(value)) and value.element_size() > 1 and not bool(value.any())


def _at(tensor: Tensor) -> int:
    return tensor.data_ptr() if type(tensor) in (Tensor, torch.nn.Parameter) and is_dense(tensor) else 0


def _memory(tensor: Tensor) -> int:
    """The same for all views of a tensor. Those without plain memory count as one."""
    return _at(tensor) and _at(tensor) - int(tensor.storage_offset()) * tensor.element_size()


def _varies(tensor: Tensor) -> bool:
    """A mask of ones may well be left out by the model."""
    values = comparable(tensor.detach()).reshape(-1) if is_dense(tensor) else None
    return (
        values is not None and (is_inexact(values) or bool((values != values[:1]).any())) and bool(values.ne(0).any())
    )
