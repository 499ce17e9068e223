"""The inputs and modules that no output depends on, and that a case therefore does not check.

One pass follows each of them through the operators, and finds those that seem to reach no output. A second gives those
other values, since they can also get there unseen: through NumPy, or a kernel that is no operator.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gm.compare.kernel import is_equal
from gm.compare.outputs import Outputs
from gm.environment.flags import Flags
from gm.run.operators import Call
from gm.run.placement import placed
from gm.run.runner import Runner
from gm.run.steps.progress import FirstSteps, Follower
from gm.run.stream import Proceed
from gm.tensors import portable_rng
from gm.tensors.kinds import comparable, is_dense, is_inexact, is_opaque
from gm.tensors.tree import tensors_in

_NAMES_SHOWN = 5
_FOLLOWED_STEPS = 2  # of a run: what these leave unused is only a suspect, and the second pass is the whole run
_FACTORS = 1 << 12  # random ones, repeated over a tensor


class _Flow(Follower):
    """Which sources each piece of memory was computed from, as the bits of a number."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._bits: dict[str, int] = {}
        self._sources: dict[int, int] = {}
        self._used = 0

    def add(self, name: str, tensor: Tensor) -> Tensor:
        bit = self._bits.setdefault(name, 1 << len(self._bits))
        self._sources[_memory(tensor)] = self._of([tensor]) | bit
        return tensor

    def unused(self) -> set[str]:
        return {name for name, bit in self._bits.items() if not bit & self._used}

    def settings(self) -> contextlib.AbstractContextManager[Any]:
        for name, parameter in _parameters(self._runner).items():
            self.add(name, parameter)
        return contextlib.nullcontext()

    def operator(self, call: Call, proceed: Proceed) -> Any:
        is_fresh = "lift_fresh" in call.operator.name  # as from `torch.tensor`, perhaps where a freed tensor was
        sources = 0 if call.operator.kind == "blank" or is_fresh else self._of(_effective(call))
        result = proceed(call)
        made = [*tensors_in(result), *call.written()]
        if not made:  # a number, which Python may branch on
            self._used |= sources
        given = set() if is_fresh else set(map(_memory, call.tensors()))
        for memory in map(_memory, made):
            self._sources[memory] = sources | (self._sources.get(memory, 0) if memory in given else 0)
        return result

    def forward_ends(self, value: Any) -> None:
        self._used |= self._of(tensors_in(value))

    def result(self, value: Any) -> None:
        self.forward_ends(value)

    def _of(self, tensors: Iterable[Tensor]) -> int:
        return functools.reduce(operator.or_, (self._sources.get(_memory(tensor), 0) for tensor in tensors), 0)


def unused_warnings(
    runner: Runner, flags: Flags, device: torch.device, is_same: Callable[[Outputs], bool]
) -> list[str]:
    """`is_same` says whether a result would pass as the model's own."""
    inputs = {f"input {path}" for path, tensor in runner.inputs.tensors().items() if _can_scramble(tensor)}
    if not inputs and not _parameters(runner):
        return []
    again, flow = functools.partial(runner.again, flags, device=device), _Flow(runner)

    def is_unused(names: Collection[str]) -> bool:
        chosen = _Scrambling(runner, names)
        with contextlib.suppress(Exception):  # it did depend on them
            return is_same(
                again(within=[chosen], change=lambda path, x: _scrambled(x) if f"input {path}" in names else x)
            )
        return False

    try:
        first = again(
            within=[FirstSteps(_FOLLOWED_STEPS), flow], change=lambda path, x: flow.add(f"input {path}", _scrambled(x))
        )
    except Exception:  # it depends on some input, and cannot take other values of it
        return []
    ignored = inputs if is_same(first) else set()
    suspects = (flow.unused() - ignored) & (inputs | _parameters(runner).keys())
    groups = [group for group in (suspects & inputs, suspects - inputs) if group]
    found = suspects if suspects and is_unused(suspects) else set[str]()
    if not found and len(groups) > 1:
        found = next(filter(is_unused, groups), found)
    found |= ignored
    return _warnings(sorted(found & inputs), bool(inputs) and inputs <= found, _whole_modules(runner, found))


class _Scrambling(contextlib.ExitStack):
    """Gives parameters other values, once the pass has placed them."""

    def __init__(self, runner: Runner, names: Collection[str]) -> None:
        super().__init__()
        self._runner, self._names = runner, names

    def __enter__(self) -> _Scrambling:
        chosen = {tensor.data_ptr() for name, tensor in _parameters(self._runner).items() if name in self._names}
        self.enter_context(placed(self._runner.parts, None, lambda x: _scrambled(x) if _at(x) in chosen else x))
        return self


def _warnings(inputs: Sequence[str], are_all: bool, modules: Sequence[str]) -> list[str]:
    found = []
    if are_all:
        found.append("The output does not depend on the input, so this case checks little. Try gm.seeded.")
    elif inputs:
        names = _listed("input", [name.removeprefix("input ") for name in inputs])
        found.append(f"The output does not depend on {names}. Check that the model is given what it expects.")
    if modules:
        remedy = "Return what is computed there, or use gm.seeded if weights of zero cut it off."
        names = f"the parameters of {_listed('module', modules)}"
        found.append(f"The output does not depend on {names}, so a fault there would pass. {remedy}")
    return found


def _listed(kind: str, names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
    return f"the {kind}{'s' * (len(names) > 1)} {', '.join(names[:_NAMES_SHOWN])}{more}"


def _whole_modules(runner: Runner, unused: Collection[str]) -> list[str]:
    """The outermost modules that have parameters, and none that is used."""
    idle, found = {id(each) for name, each in _parameters(runner).items() if name in unused}, dict[str, None]()
    for name, module in runner.parts.modules().items() if idle else ():
        own = set(map(id, module.parameters()))
        if own and own <= idle and not any(outer in found for outer in _outer_names(name)):
            found[name] = None
    return [runner.parts.label(name) or name for name in found]


def _outer_names(name: str) -> list[str]:
    return ["", *(name[:at] for at, letter in enumerate(name) if letter == ".")]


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


def _can_scramble(tensor: Tensor) -> bool:
    return is_dense(tensor) and not is_equal(_scrambled(tensor), tensor)


def _scrambled(tensor: Tensor) -> Tensor:
    """Other values of the same kind. Integers only trade places, so that indices stay valid."""
    if not is_dense(tensor):
        return tensor
    values = comparable(tensor.detach())
    rolled = values.flatten().roll(tensor.numel() // 3 + 1).view(tensor.shape)
    if not is_inexact(tensor):
        return rolled.view(tensor.dtype) if is_opaque(tensor.dtype) else rolled.to(tensor.dtype)
    factors = (torch.from_numpy(portable_rng.uniform("scramble", _FACTORS)) / 2 + 0.5).to(tensor.device, values.dtype)
    return (rolled * factors.repeat(tensor.numel() // _FACTORS + 1)[: tensor.numel()].view(tensor.shape)).to(
        tensor.dtype
    )
