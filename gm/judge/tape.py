"""Measuring each module's own rounding error.

A real pass is taped. A pass with twins is then compared with the tape wherever a module is entered or left, and goes on
from the tape's values, so that no error is carried from one stretch of code into the next.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gm.environment.detect import CPU
from gm.environment.memory import fits, free_bytes
from gm.judge.errors import FEW, Errors, is_judged, largest
from gm.judge.gain import TYPICAL
from gm.judge.modules import OUTSIDE, ModuleErrors
from gm.run.blame import Unavailable
from gm.run.decisions import is_a_guard, kind_of, likeness_of, may_decide
from gm.run.float64 import Float64Pass
from gm.run.operators import Call, Operator
from gm.run.stream import Crossing, Interceptor, Proceed
from gm.run.trace.recorder import Recorder
from gm.schema import RESULT, Site
from gm.tensors.blocks import kept
from gm.tensors.kinds import SIXTEEN_BITS, is_narrow, unit_of, without_repeats
from gm.tensors.storages import WhileUnchanged
from gm.tensors.tree import tensors_in

_ASK_EVERY = 1 << 28  # bytes that are taped before gm looks at the free memory again
_SHARE = 16  # the tape may take so small a part of the free memory of a GPU, which then need not be waited for
_DEPTH = 5  # of the containers that are looked into

_Kept = TypeVar("_Kept")


class _Checkpoints(Recorder[_Kept]):
    """Beside those of modules, the sites of decisions and of operators that start anew. These have a `name`.

    They end with the first forward pass: after it, the weights of a run are no longer those of float64.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_over = False

    def on_rank(self, rank: int) -> Interceptor | None:
        return None if rank else self

    def pick(self, value: Any, *, leaving: bool) -> list[Tensor]:
        return judged_in(value)

    def counts(self, call: Call) -> bool:
        """Whether the arguments of a decision do."""
        return True

    def module(self, crossing: Crossing, value: Any) -> Any:
        return value if self.is_over else super().module(crossing, value)

    def result(self, value: Any) -> None:
        if not self.is_over:
            self.take(RESULT, None, judged_in(value))
        self.is_over = True

    def forward_ends(self, value: Any) -> None:
        self.result(value)

    def operator(self, call: Call, proceed: Proceed) -> Any:
        operator, restarts = call.operator, starts_anew(call.operator)
        if self.is_over or operator.kind == "view" or not (restarts or kind_of(call)):
            return proceed(call)
        # Each device has its own kernels for attention, and the reference may run on another.
        name = "attention" if operator.is_attention else repr(likeness_of(call))
        given = call.args[:3] if operator.is_attention else call.args[1] if operator.name == "copy" else call.tensors()
        site, tensors = self.site(call.module, "input" if restarts else "scores", name=name), judged_in(given)
        if operator.is_attention and _repeats_a_cache(call, site.call + 1):
            tensors = tensors[:1]
        self.take(site, call.module, tensors if self.counts(call) else [])
        result = proceed(call)
        if restarts:
            self.take(self.site(call.module, "output", name=name), call.module, judged_in(call.results_of(result)))
        return result


class Tape(_Checkpoints[list[Tensor | None]]):
    """Keeps the real pass's tensors. None stands for one that float64 has been given already."""

    def __init__(self) -> None:
        super().__init__()
        self.units: dict[str, float] = {}  # for each module that rounds to 16 bits, how coarsely
        self._size, self._room = 0, dict[torch.device, int]()
        self._forced = WhileUnchanged[bool]()

    def operator(self, call: Call, proceed: Proceed) -> Any:
        result = super().operator(call, proceed)
        if not self.is_over:
            self._note_dtypes(call.module, tensors_in(result))
        return result

    def counts(self, call: Call) -> bool:
        return not is_a_guard(call)

    def keep(self, site: Site, owner: str | None, tensors: list[Tensor]) -> list[Tensor | None]:
        self._note_dtypes(owner, tensors)
        self._size += sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        if self._size > _ASK_EVERY:
            if not fits(2 * self._size, CPU):
                raise Unavailable("what its modules compute does not fit in memory")
            self._size = 0
        # A kernel that gm cannot see may write in place unannounced, so what leaves a module is always kept.
        is_entry = _is_crossing(site) and not site.is_exit
        copies = [None if is_entry and self._forced.get(t) else self._copy(t) for t in tensors]
        for tensor in tensors if _is_crossing(site) else ():
            self._forced.set(tensor, True)
        return copies

    def _copy(self, tensor: Tensor) -> Tensor:
        own = without_repeats(tensor.detach())
        if own.is_cpu:
            return kept(own)
        if own.device not in self._room:
            self._room[own.device] = free_bytes(own.device) // _SHARE
        self._room[own.device] -= own.numel() * own.element_size()
        return own.clone() if self._room[own.device] >= 0 else kept(own)

    def _note_dtypes(self, module: str | None, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor.dtype in SIXTEEN_BITS:
                self.units[_owner(module)] = max(self.units.get(_owner(module), 0.0), unit_of(tensor.dtype))


class _Measured(NamedTuple):
    owner: str
    number: int  # of its error
    luck: float  # what that is divided by
    unit: float  # of the real tensor


class Playback(_Checkpoints[list[_Measured]]):
    """Keeps the errors of a tape's tensors in a float64 pass. If it `forces`, that pass goes on from the tape's."""

    def __init__(self, tape: Tape, *, forces: bool, only: Collection[str] | None = None) -> None:
        """`only` are the modules to measure."""
        super().__init__()
        self._tape, self._forces, self._only, self._errors = tape, forces, only, Errors()

    def wants(self, operator: Operator) -> bool:
        return starts_anew(operator) or may_decide(operator)

    def keep(self, site: Site, owner: str | None, tensors: list[Tensor]) -> list[_Measured]:
        found, take = [], self._tape.kept.pop if self._forces else self._tape.kept.get
        # The operator check answers for an operator's result.
        is_measured = (_is_crossing(site) or not site.is_exit) and (self._only is None or _owner(owner) in self._only)
        is_forced = self._forces and (_is_crossing(site) or site.is_exit)
        for tensor, taped in zip(tensors, take(site, ()), strict=False):
            if taped is None:
                continue
            own = without_repeats(self.values.of(tensor).detach())
            if (taped.shape, taped.is_complex()) != (own.shape, own.is_complex()):
                continue
            taped = taped if own.is_cpu and taped.is_cpu else taped.to(own.device)
            if is_measured:
                number, luck = self._errors.add(taped, own), 1 + FEW / own.numel()
                found.append(_Measured(_owner(owner), number, luck, unit_of(taped.dtype)))
            if is_forced and not isinstance(tensor, torch.nn.Parameter) and self._has_strayed(own, taped):
                self.values.assign(tensor, taped)
        return found

    def _has_strayed(self, own: Tensor, taped: Tensor) -> bool:
        """A tensor without a twin is a constant, unless a module that is not measured has made it."""
        return not is_narrow(own) or (self._only is not None and not torch.equal(own, taped.to(own.dtype)))

    def errors(self, run: Float64Pass) -> ModuleErrors:
        """After the pass. `run` is the plain one of its kind."""
        by_owner, decisions = defaultdict(list), dict[str, float]()
        found, measured = self._errors.fetch(), ((site, each) for site, own in self.kept.items() for each in own)
        for site, (owner, number, luck, unit) in measured:
            by_owner[owner].append(error := found[number].times(1 / luck))
            if site.role == "scores":
                decisions[owner] = float(f"{max(error.rms, TYPICAL * unit, decisions.get(owner, 0.0)):.2g}")
        errors = {owner: largest(errors) for owner, errors in by_owner.items()}
        opaque, replaced = (set(map(_owner, each)) for each in (run.unseen | run.replaced, run.replaced))
        called = {_owner(site.module) for site in self.kept if _is_crossing(site)}
        return ModuleErrors(errors, decisions, opaque, replaced, called, self._tape.units)


@functools.cache
def starts_anew(operator: Operator) -> bool:
    """Softmax would multiply the error of its scores, and a decomposition has many right results."""
    return operator.is_attention or operator.name in ("_softmax", "_safe_softmax") or "linalg" in operator.name


def _repeats_a_cache(call: Call, count: int) -> bool:
    """Keys and values of each call would take quadratic memory, so those of calls 1 to 4, 6, 8, 12, 16... are kept."""
    return bool(call.args[1].numel() > call.args[0].numel()) and count // (count & -count) > 3


def judged_in(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value, _DEPTH) if is_judged(tensor)]


def _is_crossing(site: Site) -> bool:
    return site.module is not None and not site.name


def _owner(module: str | None) -> str:
    return OUTSIDE if module is None else module
