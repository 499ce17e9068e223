"""Each module's own rounding error, which shows lost accuracy and kernels that are no operators, such as Triton's.

A real pass is taped. A pass with twins is then compared with the tape wherever a module is entered or left, and goes on
from the tape's values, so that no error is carried from one stretch of code into the next.
"""

from __future__ import annotations

import enum
import weakref
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gm.environment.detect import CPU
from gm.environment.memory import fits
from gm.judge.errors import FEW, error_of, fetched, is_judged, largest
from gm.judge.faults import Fault
from gm.key import Precision
from gm.limits import MODULE, SENSITIVE, TF32_UNIT
from gm.run.blame import Unavailable
from gm.run.decisions import CallNames, kind_of
from gm.run.float64 import Float64Pass
from gm.run.operators import Call
from gm.run.steps.progress import Follower
from gm.run.stream import Crossing, Proceed
from gm.schema import Accuracy, RelativeError, Site
from gm.tensors.blocks import kept
from gm.tensors.kinds import SIXTEEN_BITS, is_narrow, unit_of, without_repeats
from gm.tensors.tree import tensors_in

OUTSIDE = "(outside)"  # stands for the code that no module holds
_TYPICAL = 0.4  # of the most that one rounding moves a value: its RMS
_UNITS: dict[Precision, float] = {"tf32": TF32_UNIT, "fp16": unit_of(torch.float16), "bf16": unit_of(torch.bfloat16)}
_ASK_EVERY = 1 << 28  # bytes that are taped before gm looks at the free memory again
_DEPTH = 5  # of the containers that are looked into


class _Use(enum.Enum):
    ENTRY = "of a module: compared, then overwritten"
    EXIT = "of a module: the same"
    ARGUMENT = "compared"
    DECIDING = "the argument of a decision: compared"
    RESULT = "of an operator that the operator check answers for: overwritten"


class _Checkpoints(Follower):
    """The places at which both passes are compared, and those after which float64 goes on from the real values.

    They end with the first forward pass: after it, the weights of a run are no longer those of float64.
    """

    def __init__(self) -> None:
        self._sites, self._is_over = CallNames(), False
        self.called: set[str] = set()

    def reach(self, site: Hashable, owner: str, tensors: list[Tensor], use: _Use) -> None:
        raise NotImplementedError

    def module(self, crossing: Crossing, value: Any) -> Any:
        if self._is_over:
            return value
        owner = _owner(crossing.name if crossing.leaving else crossing.caller)
        site = self._sites.numbered((crossing.name, crossing.leaving))
        self.reach(site, owner, judged_in(value), _Use.EXIT if crossing.leaving else _Use.ENTRY)
        self.called.add(crossing.name)
        return value

    def result(self, value: Any) -> None:
        if not self._is_over:
            self.reach(None, OUTSIDE, judged_in(value), _Use.ARGUMENT)
        self._is_over = True

    def forward_ends(self, value: Any) -> None:
        self.result(value)

    def operator(self, call: Call, proceed: Proceed) -> Any:
        operator, restarts = call.operator, starts_anew(call)
        if self._is_over or operator.kind == "view" or not (restarts or kind_of(call)):
            return proceed(call)
        owner = _owner(call.module)
        # Each device has its own kernels for attention, and the reference may run on another.
        site = self._sites.numbered((call.module, "attention")) if operator.is_attention else self._sites.of(call)
        given = call.args[:3] if operator.is_attention else call.args[1] if operator.name == "copy" else call.tensors()
        self.reach((site, False), owner, judged_in(given), _Use.ARGUMENT if restarts else _Use.DECIDING)
        result = proceed(call)
        if restarts:
            self.reach((site, True), owner, judged_in(call.results_of(result)), _Use.RESULT)
        return result


class Tape(_Checkpoints):
    """Keeps the real pass's tensors, on the CPU."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[Hashable, list[Tensor | None]] = {}  # None for one that float64 has been given already
        self.units: dict[str, float] = {}  # for each module that rounds to 16 bits, how coarsely
        self._size = 0
        self._forced: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    def operator(self, call: Call, proceed: Proceed) -> Any:
        result = super().operator(call, proceed)
        if not self._is_over:
            self._note_dtypes(_owner(call.module), list(tensors_in(result)))
        return result

    def reach(self, site: Hashable, owner: str, tensors: list[Tensor], use: _Use) -> None:
        self._note_dtypes(owner, tensors)
        self._size += sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        if self._size > _ASK_EVERY:
            if not fits(2 * self._size, CPU):
                raise Unavailable("what its modules compute does not fit in memory")
            self._size = 0
        # A kernel that gm cannot see may write in place unannounced, so what leaves a module is always kept.
        self.tensors[site] = [None if use is _Use.ENTRY and self._is_known(t) else _kept(t) for t in tensors]
        for tensor in tensors if use in (_Use.ENTRY, _Use.EXIT) else ():
            if not tensor.is_inference():
                self._forced[id(tensor)] = weakref.ref(tensor), tensor._version

    def _is_known(self, tensor: Tensor) -> bool:
        known, version = self._forced.get(id(tensor), (None, 0))
        return known is not None and known() is tensor and version == tensor._version

    def _note_dtypes(self, owner: str, tensors: list[Tensor]) -> None:
        for dtype in (tensor.dtype for tensor in tensors if tensor.dtype in SIXTEEN_BITS):
            self.units[owner] = max(self.units.get(owner, 0.0), unit_of(dtype))


class Forcing(_Checkpoints):
    """Compares a float64 pass with a tape, and overwrites its tensors with the tape's."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape
        self._owners: list[str] = []
        self._errors: list[Tensor] = []
        self._deciding: dict[int, float] = {}  # among those errors, with the least that the dtype's rounding stands for

    def reach(self, site: Hashable, owner: str, tensors: list[Tensor], use: _Use) -> None:
        for tensor, taped in zip(tensors, self._tape.tensors.pop(site, ()), strict=False):
            own = without_repeats(self.values.of(tensor).detach())
            if taped is None or (taped.shape, taped.is_complex()) != (own.shape, own.is_complex()):
                continue
            real = taped.to(own.device)
            if use is _Use.DECIDING:
                self._deciding[len(self._errors)] = _TYPICAL * unit_of(real.dtype)
            if use is not _Use.RESULT:
                self._owners.append(owner)
                self._errors.append(error_of(real, own) / (1 + FEW / own.numel()))
            if (
                use not in (_Use.ARGUMENT, _Use.DECIDING)
                and not is_narrow(own)
                and not isinstance(tensor, torch.nn.Parameter)
            ):
                self.values.assign(tensor, real)

    def errors(self, run: Float64Pass) -> ModuleErrors:
        """After the pass. `run` is the plain one of its kind."""
        by_owner, decisions = defaultdict(list), dict[str, float]()
        for at, (owner, error) in enumerate(zip(self._owners, fetched(self._errors), strict=True)):
            by_owner[owner].append(error)
            if at in self._deciding:
                decisions[owner] = float(f"{max(error.rms, self._deciding[at], decisions.get(owner, 0.0)):.2g}")
        errors = {owner: largest(errors) for owner, errors in by_owner.items()}
        opaque, replaced = (set(map(_owner, each)) for each in (run.unseen | run.replaced, run.replaced))
        return ModuleErrors(errors, decisions, opaque, replaced, self.called, self._tape.units)


@dataclass(frozen=True)
class ModuleErrors:
    errors: dict[str, RelativeError]  # each module's largest, in the order in which they first hand something on
    decisions: dict[str, float]  # as in `Accuracy`
    opaque: set[str]  # they run a kernel that gm cannot see
    replaced: set[str]  # and that the reference does without
    called: set[str]
    units: dict[str, float]

    def limits(self, precision: Precision) -> tuple[float, dict[str, RelativeError]]:
        """The coarsest unit, and the limit of each module for which the floor of that unit is not the right one."""
        unit, limits = max([_UNITS.get(precision, 0.0), *self.units.values()]), {}
        for module, error in self.errors.items():
            own = unit if precision != "fp32" else self.units.get(module, 0.0)
            limit = (MODULE if error.over(MODULE.floor(own)) <= 2 else SENSITIVE).limit(error, own)
            if limit != MODULE.floor(unit):
                limits[module] = limit.rounded()
        return unit, limits

    def kernels(self) -> dict[str | None, float]:
        """About the smallest change that fails, for each module that only this check answers for."""
        unit, limits = self.limits("fp32")
        return {None if n == OUTSIDE else n: limits.get(n, MODULE.floor(unit)).rms for n in sorted(self.replaced)}

    def coarser_decision(self, recorded: Sequence[Mapping[str, float]], then: Collection[str]) -> Fault | None:
        """The first module that decides by far rougher values than it did. Code may come from one that is gone."""
        for module, error in self.decisions.items():
            is_new = module != OUTSIDE and module not in then
            known = (
                e for each in recorded for name, e in each.items() if is_new or name == module or self._is_gone(name)
            )
            limit = SENSITIVE.rms.limit(max(known, default=0.0))
            if error > limit:
                return Fault.by_rms("module", _site(module), error, limit)
        return None

    def _is_gone(self, module: str) -> bool:
        return module != OUTSIDE and module not in self.called

    def first_fault(self, recorded: Sequence[Accuracy], then: Collection[str]) -> Fault | None:
        """The first module that is over its limit in every recording. `then` are the modules that ran in those."""
        gone = [name for name in then if name not in self.called]
        for module, error in self.errors.items():
            is_new = module != OUTSIDE and module not in then
            limit = largest(_limit(module, accuracy, gone, is_new) for accuracy in recorded)
            if error.over(limit) > 1:
                return Fault("kernel" if module in self.opaque else "module", _site(module), error, limit)
        return None


def _limit(module: str, accuracy: Accuracy, gone: Collection[str], is_new: bool) -> RelativeError:
    """Code that has moved into a module brings its limit along: from above, or from modules that are gone."""
    heirs = [name for name in gone if is_new or _holds(module, name)]
    heirs += [name for name in accuracy.modules if is_new and _holds(name, module)]
    return largest(accuracy.modules.get(name, MODULE.floor(accuracy.unit or 0)) for name in (module, *heirs))


def _holds(outer: str, inner: str) -> bool:
    return outer in (OUTSIDE, "") or inner.startswith(f"{outer}.")


def starts_anew(call: Call) -> bool:
    """Softmax would multiply the error of its scores, and a decomposition has many right results."""
    operator = call.operator
    return operator.is_attention or operator.name in ("_softmax", "_safe_softmax") or "linalg" in operator.name


def _site(owner: str) -> Site:
    return Site(module=None if owner == OUTSIDE else owner)


def _owner(module: str | None) -> str:
    return OUTSIDE if module is None else module


def judged_in(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value, _DEPTH) if is_judged(tensor)]


def _kept(tensor: Tensor) -> Tensor:
    return kept(without_repeats(tensor.detach()))
