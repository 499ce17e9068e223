"""A model's run in float64: the same function, with next to no rounding."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gm.compare.outputs import Outputs
from gm.environment.detect import CPU
from gm.environment.memory import fits
from gm.run.decisions import Decisions, SteadyOrder
from gm.run.placement import placed
from gm.run.runner import Context, Runner
from gm.run.settings import setting, without_fused_transformer
from gm.run.trace import Trace, Tracer
from gm.run.unrounded import Unrounded
from gm.run.widening import Nudge, Widening
from gm.tensors.images import may_give_images
from gm.tensors.kinds import SIXTEEN_BITS, float64_device, is_inexact


class Unavailable(Exception):
    """A probe or a deep check cannot run here."""


@dataclass(frozen=True)
class _Way:
    device: torch.device
    copies: bool  # all the model's tensors are widened for the whole pass, and not by each operator


@dataclass(frozen=True)
class Float64Run:
    outputs: Outputs
    decisions: Decisions
    in_float32: frozenset[str]  # operators that have no float64 kernel
    way: _Way


class Float64:
    """The float64 passes of one model. The first finds a way in which the model runs, and the others keep to it."""

    def __init__(self, runner: Runner, device: torch.device) -> None:
        self.runner, self._device = runner, device
        self._expects_trace = False
        self._traces: dict[bool, Trace] = {}  # of the plain pass, by whether they follow the backward pass too

    def expect_trace(self) -> None:
        """Trace the plain pass, if that is still to be made, and so save `trace` a pass of its own."""
        self._expects_trace = not self.runner.options.backward  # tracing gradients changes the pass

    def trace(self, *, backward: bool) -> Trace:
        self.run()
        if backward not in self._traces:
            self._traces[backward] = Trace.take(self.runner.parts, self.again, backward=backward)
        return self._traces[backward]

    def run(self) -> Float64Run:
        """The plain pass, which is made once."""
        if isinstance(self._first, Unavailable):
            raise self._first
        return self._first

    def again(self, within: Sequence[Context] = (), nudge: Nudge | None = None) -> Outputs:
        return self._pass(self.run().way, within, Widening(nudge), nudge)

    def with_wide_weights(self) -> Outputs | None:
        """The plain pass, with code that asks for a weight's dtype told float64 too. None if that changes nothing."""
        way = self.run().way
        if way.copies or not any(tensor.dtype in SIXTEEN_BITS for tensor in self.runner.parts.state().values()):
            return None
        return self._pass(_Way(way.device, True), (), Widening(), None)

    @functools.cached_property
    def _first(self) -> Float64Run | Unavailable:
        if self.runner.draws == "torch" or self.runner.unportable:
            return Unavailable(f"in float64, {self.runner.unportable or 'torch'} draws other numbers")
        reasons = []
        for way in self._ways():
            decisions, widening, tracer = Decisions(), Widening(), Tracer(False) if self._expects_trace else None
            try:
                outputs = self._pass(way, [tracer, decisions] if tracer else [decisions], widening, None)
            except Exception as error:
                reasons.append(brief(error))
            else:
                self._traces = {False: tracer.trace(self.runner.parts)} if tracer else {}
                return Float64Run(outputs, decisions, frozenset(widening.in_float32), way)
        return Unavailable(reasons[0])

    def _ways(self) -> list[_Way]:
        """A copy serves code that compares dtypes or writes into its weights, and the CPU a kernel with no float64."""
        devices = dict.fromkeys([float64_device(self._device), CPU])
        choices = [True] if self.runner.writes_tensors else [False, True]
        return [_Way(device, copies) for device in devices for copies in choices]

    def _pass(self, way: _Way, within: Sequence[Context], widening: Widening, nudge: Nudge | None) -> Outputs:
        runner, state = self.runner, self.runner.parts.state().values()
        held = sum(tensor.numel() * (8 if way.copies else tensor.element_size()) for tensor in state)
        if (way.copies or way.device != runner.device) and not fits(held, way.device):
            raise Unavailable("a copy of the model does not fit in memory")

        def widen(tensor: Tensor) -> Tensor:
            wide = widening.widen(tensor)
            return nudge(tensor.clone()) if nudge and wide is tensor and is_inexact(tensor) else wide

        own = next(
            (t.dtype for t in (*state, *runner.inputs.tensors().values()) if is_inexact(t) and not t.is_complex()), None
        )
        contexts: list[Context] = [
            placed(runner.parts, None, widen if way.copies else None),
            setting(torch.backends.mkldnn, "enabled", False),
            without_fused_transformer(),
            by_default(torch.float64),
            _constants_of(own or torch.float32),
        ]
        unrounded = [Unrounded()] if may_give_images() else []
        interceptors = [*within, *unrounded, SteadyOrder(), widening]
        outputs = runner.again(device=way.device, within=[*contexts, *interceptors], change=lambda _, x: widen(x))
        return unrounded[0].added_to(outputs) if unrounded else outputs


def brief(error: BaseException) -> str:
    first = str(error).strip().partition("\n")[0][:160]
    return first if isinstance(error, Unavailable) else f"{type(error).__name__}: {first}"


@contextlib.contextmanager
def by_default(dtype: torch.dtype | None) -> Iterator[None]:
    """Set the dtype of the tensors that a model makes as it runs. None leaves it as it is."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype or before)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextlib.contextmanager
def _constants_of(own: torch.dtype) -> Iterator[None]:
    """A mask of `finfo(x.dtype).min`, or RMSNorm's default `eps`, would otherwise change with the dtype."""
    finfo, rms_norm = torch.finfo, getattr(torch, "rms_norm", None)
    default = finfo(own if own == torch.float64 else torch.float32).eps

    def own_finfo(dtype: torch.dtype = torch.float64) -> torch.finfo:
        return finfo(own if dtype == torch.float64 else dtype)

    def own_rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Tensor:
        assert rms_norm is not None
        return rms_norm(input, normalized_shape, weight, default if eps is None else eps)

    norm = setting(torch, "rms_norm", own_rms_norm) if rms_norm else contextlib.nullcontext()
    with setting(torch, "finfo", own_finfo), norm:
        yield
