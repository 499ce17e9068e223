"""A model's run in float64: the same function, with next to no rounding.

A kernel that is no operator and has no formula cannot run on twins. In float32 that makes the limit 4 times as wide. At
16 bits its rounding would be in the reference, so that is made from a float32 copy of the model, or else on the CPU,
and the operator check answers for the kernel's module. If the model runs in neither way, the reference keeps that
rounding. A model that cannot run with twins on its GPU does so on the CPU.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gm.compare.outputs import Outputs
from gm.environment.detect import CPU
from gm.environment.flags import Flags
from gm.environment.memory import fits
from gm.run.blame import Unavailable
from gm.run.decisions import Decisions, Replay, SteadyOrder, Taken
from gm.run.dispatch import unobserved
from gm.run.exact import Exact
from gm.run.gathering import shard_of
from gm.run.nudge import Nudge
from gm.run.operators import Call, Operator
from gm.run.placement import placed
from gm.run.runner import Context, Runner
from gm.run.scores.follow import Scores
from gm.run.settings import setting, without_fused_transformer
from gm.run.steps.hold import Hold
from gm.run.steps.progress import FirstSteps
from gm.run.stream import Crossing, Interceptor, Proceed
from gm.run.trace.calls import Trace, Tracer
from gm.run.trace.recorder import DEPTH
from gm.run.twins import Twins
from gm.run.unrounded import Unrounded
from gm.schema import SCORES, Role
from gm.tensors.images import may_give_images
from gm.tensors.kinds import float64_device, has_float_memory, has_memory, is_narrow, widened_to
from gm.tensors.tree import tensors_in

_ROOM = 2  # times the weights in float64: with so much free memory, keeping them leaves enough for the pass


@dataclass(frozen=True)
class Way:
    """Where and how the model runs beside its twins."""

    device: torch.device
    in_float32: bool = False  # its weights and inputs are widened to that, and autocast is off


@dataclass(frozen=True)
class Float64Pass:
    outputs: Outputs
    decisions: Decisions
    in_float32: frozenset[str]  # operators that have no float64 kernel
    unseen: frozenset[str | None]  # modules with a kernel that cannot run on twins
    coarse: frozenset[str | None]  # those among them whose kernel rounds to 16 bits
    way: Way
    replaced: frozenset[str | None] = frozenset()  # modules whose 16-bit kernel this way does without


class Float64:
    """The float64 passes of one model. The first finds a way in which the model runs, and the others keep to it."""

    def __init__(
        self, runner: Runner, device: torch.device, autocast: torch.dtype | None = None, held: range | None = None
    ) -> None:
        """`held` are the steps of a chaotic run that all start from one state."""
        self.runner, self._device, self.autocast, self.held = runner, device, autocast, held
        self.guests: list[Context] = []  # they watch the first attempt at the plain pass
        self._expects_trace = self._reuses_weights = False
        self.scored: Collection[Role] = SCORES  # the kinds that are looked for: all, and then those that were found
        self._replayed: tuple[Mapping[Hashable, Taken], Outputs, str | None] | None = None  # the last
        self._traces: dict[bool, Trace] = {}  # of the plain pass, by whether they follow the backward pass too
        self.traced: Outputs | None = None  # the first step of a run, as the last trace has seen it

    def on_the_cpu(self) -> Float64:
        return Float64(self.runner, CPU, self.autocast, self.held)

    @property
    def has_backward(self) -> bool:
        return self.runner.options.backward or self.runner.is_run

    @property
    def has_run(self) -> bool:
        return "_first" in vars(self)

    def expect_trace(self) -> None:
        """Trace the plain pass, if that is still to be made, and so save `trace` a pass of its own."""
        self._expects_trace = not self.has_backward  # tracing gradients changes the pass

    def trace(self, *, backward: bool) -> Trace:
        """Of the first step."""
        self.run()
        if backward not in self._traces:
            outputs = self.again([FirstSteps(1), tracer := Tracer(self.runner.parts, backward)])
            self.traced = outputs if self.runner.is_run else None
            self._traces[backward] = tracer.trace(self.runner.parts)
        return self._traces[backward]

    def run(self) -> Float64Pass:
        """The plain pass, which is made once."""
        if isinstance(self._first, Unavailable):
            raise self._first
        return self._first

    def again(self, within: Sequence[Context] = (), nudge: Nudge | None = None) -> Outputs:
        return self._pass(self.run().way, within, Twins(sees_all=not self.run().unseen), Exact(nudge))

    def unscored(self, within: Sequence[Context], nudge: Nudge | None = None) -> Outputs:
        self.run()
        with setting(self, "scored", ()):
            return self.again(within, nudge)

    def watched(self, within: Sequence[Context], only: Collection[str | None] | None = None) -> None:
        """A pass for the sake of its interceptors, in which `only` these modules have to be exact."""
        run = self.run()
        with setting(self, "scored", ()):
            self._pass(run.way, within, Twins(sees_all=not run.unseen, only=only), Exact())

    def replaying(self, taken: Mapping[Hashable, Taken]) -> tuple[Outputs, str | None]:
        """The result with another pass's decisions, and the first of them that float64 takes otherwise."""
        if self.run().decisions.are_as(taken):
            return self.run().outputs.without_scores(), None
        if self._replayed is None or self._replayed[0] is not taken:
            self._replayed = taken, self.unscored([replay := Replay(taken)]), replay.tipped
        return self._replayed[1:]

    def with_inputs_moved(self, nudge: Nudge) -> Outputs:
        return self._pass(self.run().way, (), Twins(sees_all=not self.run().unseen), Exact(), Exact(nudge))

    def in_float32(self) -> Outputs:
        """The plain pass of a model that is told of no 16-bit dtype, and so leaves out the code for those."""
        return self._pass(Way(self.run().way.device, True), (), Twins(), Exact())

    @functools.cached_property
    def _first(self) -> Float64Pass | Unavailable:
        """A 16-bit kernel that gm cannot see would leave its rounding in the result. Other ways may do without it."""
        if self.runner.draws == "torch" or self.runner.unportable:
            return Unavailable(f"in float64, {self.runner.unportable or 'torch'} draws other numbers")
        home = float64_device(self._device)
        first = self._attempt(Way(home))
        if isinstance(first, Unavailable):
            other = first if home == CPU else self._attempt(Way(CPU))
            return first if isinstance(other, Unavailable) else other
        for way in [Way(home, True), *[Way(CPU)] * (home != CPU)] if first.coarse else ():
            other = self._attempt(way)
            if not isinstance(other, Unavailable) and not other.coarse:
                return replace(other, replaced=first.coarse)
        if first.coarse and "blunt" in self.runner.options.allow:
            return Unavailable("a kernel that gm cannot see takes 16 bits only")
        return self._attempt(first.way) if first.coarse else first

    def _attempt(self, way: Way) -> Float64Pass | Unavailable:
        found = self._attempt_with(way, twins := Twins(may_spoil=not self.runner.starts_slowly))
        return self._attempt_with(way, Twins()) if twins.unseen.is_spoiled else found

    def _attempt_with(self, way: Way, twins: Twins) -> Float64Pass | Unavailable:
        decisions, exact = Decisions(), Exact()
        tracer = Tracer(self.runner.parts) if self._expects_trace else None
        guests, self.guests = self.guests, []
        try:
            outputs = self._pass(way, [_Custody(), *guests, *filter(None, [tracer]), decisions], twins, exact)
        except Unavailable as error:
            return Unavailable(str(error))  # without the traceback, which would keep the pass's tensors
        if not twins.unseen.is_spoiled:
            self.scored = {output.site.role for output in outputs}.intersection(self.scored)
        self._traces = {False: tracer.trace(self.runner.parts)} if tracer else {}
        self._reuses_weights, unseen = exact.has_reused, twins.unseen.by_module()
        coarse = frozenset(module for module, is_coarse in unseen.items() if is_coarse)
        return Float64Pass(outputs, decisions, frozenset(exact.in_float32), frozenset(unseen), coarse, way)

    def _pass(
        self, way: Way, within: Sequence[Context], twins: Twins, exact: Exact, of_inputs: Exact | None = None
    ) -> Outputs:
        runner, state = self.runner, self.runner.parts.state().values()
        extra = 8 * runner.writes_tensors + 4 * way.in_float32
        held = sum(tensor.numel() * (extra + tensor.element_size() * (way.device != runner.device)) for tensor in state)
        if held and not fits(held, way.device):
            raise Unavailable("a copy of the model does not fit in memory")
        if not runner.writes_tensors and fits(held + _ROOM * 8 * sum(map(Tensor.numel, state)), way.device):
            within = [_constant(runner, exact, at_once=self._reuses_weights), *within]

        def widened(tensor: Tensor) -> Tensor:
            return widened_to(torch.float32 if way.in_float32 else None, tensor)

        def with_twin(tensor: Tensor, source: Exact) -> Tensor:
            """What a pass goes on to change is nudged once, at its start, and not each time that it is read."""
            if not has_float_memory(tensor):
                return tensor
            copy = widened(tensor).clone()
            twins.assign(copy, source.moved(tensor))
            return copy

        weights = functools.partial(with_twin, source=exact) if runner.changes_weights else widened
        kernels = _PlainKernels()
        is_changed = (runner.changes_weights or way.in_float32) and runner.parts.all_tensors(runner.reach)
        contexts: list[Context] = [
            *([kernels.off(), placed(runner.parts, None, weights)] if is_changed else []),
            _LateWeights(exact),
            *([Hold(self.held)] if self.held else []),
        ]
        scores = [Scores(with_picks="picks" in self.scored)] if self.scored else []
        unrounded = [Unrounded()] * may_give_images()
        try:
            outputs = runner.again(
                Flags(autocast=None if way.in_float32 else self.autocast),
                device=way.device,
                within=[*contexts, *scores, kernels, twins, *within, *unrounded, SteadyOrder(), exact],
                change=lambda _, tensor: with_twin(tensor, of_inputs or exact),
            )
        finally:
            twins.restore()
        for add in [each.added_to for each in scores] + [each.added_to for each in unrounded]:
            outputs = add(outputs)
        return outputs


@contextlib.contextmanager
def _constant(runner: Runner, exact: Exact, *, at_once: bool) -> Iterator[None]:
    """Once the model is in its place."""
    weights = (each for each in runner.parts.state().values() if isinstance(each, torch.nn.Parameter))
    with exact.keeping(weights, at_once=at_once):
        yield


class _LateWeights(Interceptor):
    """Those that the pass has made are nudged once too."""

    def __init__(self, exact: Exact) -> None:
        self._exact = exact

    def appear(self, tensors: Sequence[Tensor]) -> None:
        for tensor in (each for each in map(shard_of, tensors) if has_memory(each) and is_narrow(each)):
            with unobserved():
                self.values.assign(tensor, self._exact.moved(self.values.of(tensor).detach()))


class _Custody(Interceptor):
    """A kernel that works in place belongs to the module that holds the tensor, and not to the one that made it."""

    values: Twins

    def __init__(self) -> None:
        self._lent: dict[str, list[Tensor]] = {}  # to each module that is running

    def __getstate__(self) -> dict[str, Any]:
        return {"_lent": {}}

    def module(self, crossing: Crossing, value: Any) -> Any:
        back = self._lent.pop(crossing.name, []) if crossing.leaving else []
        if not self.values.unseen.waits:  # else any such write spoils the pass
            tensors = tensors_in(value, DEPTH)
            if not crossing.leaving:
                self._lent[crossing.name] = tensors
            for tensor in (*back, *tensors):
                self.values.hand_over(tensor, crossing.caller if crossing.leaving else crossing.name)
        return value


class _PlainKernels(Interceptor):
    """The recurrent layers and norms of oneDNN and cuDNN keep workspace in a layout of their dtype's own."""

    def __init__(self) -> None:
        self._were_on = {library: library.enabled for library in (torch.backends.mkldnn, torch.backends.cudnn)}

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        with self.off(), without_fused_transformer():
            yield

    @contextlib.contextmanager
    def off(self, *, is_off: bool = True) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for library, was_on in self._were_on.items():
                stack.enter_context(setting(library, "enabled", was_on and not is_off))
            yield

    def wants(self, operator: Operator) -> bool:
        return "convolution" in operator.name

    def operator(self, call: Call, proceed: Proceed) -> Any:
        """Their convolutions keep none, and are far faster."""
        if "convolution" not in call.operator.name:
            return proceed(call)
        with self.off(is_off=False):
            return proceed(call)
