"""Running one model: once for the check, and again as often as probes need, from the same state each time."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gm.activity import advance
from gm.compare.outputs import Outputs, split
from gm.compare.parameters import Weight
from gm.environment.flags import STRICT, Flags, autocast, float32_flags
from gm.errors import UsageError
from gm.progress import Clock
from gm.run.backward import gradients_of, weighting
from gm.run.blame import Unavailable, brief, is_theirs, theirs
from gm.run.compiler import eagerly, graphs_compiled
from gm.run.draws.interceptor import PortableDraws
from gm.run.draws.odds import Odds
from gm.run.inputs import Change, Inputs
from gm.run.kernels.declared import SWITCH
from gm.run.kernels.routing import Kernels
from gm.run.model_parts import ModelParts
from gm.run.options import Options
from gm.run.placement import placed
from gm.run.settings import plain_attention
from gm.run.state import Impurity, State, Tensors
from gm.run.state.imports import imports_last
from gm.run.state.objects import Containers
from gm.run.steps.drive import Driver, StepEnd, Yields
from gm.run.steps.updates import Updates, noticed
from gm.run.steps.weights import Weights
from gm.run.stream import Interceptor, Stream, Values
from gm.run.written import Writes, with_written
from gm.schema import Draws
from gm.tensors.kinds import copy_on, is_inexact, laid_out_like
from gm.tensors.spill import page_out

NEEDS_GRAD = "does not require grad"  # in the error of a model that calls autograd while gradients are off

Context = AbstractContextManager[Any] | Interceptor
Pass = Callable[[Sequence[Context]], Outputs]  # runs the model within what it is given
Examined = Callable[[], Outputs | None]


@dataclass(frozen=True)
class RealPass:
    """The pass that is checked."""

    flags: Flags
    value: Any
    outputs: Outputs
    impurity: Impurity | None  # the first change that the case does not allow
    kernels: frozenset[str] = frozenset()  # those with a formula that it ran
    stood_in: dict[str, str] = field(default_factory=dict)  # and those that it could not, with the reason


class Runner:
    """The model is on `device` already. With `move_inputs`, each pass puts its copies of the inputs there too."""

    starts_slowly = False  # a pass costs more than any observer adds to it
    unrewound = (  # why two passes may differ, and what to do
        "It depends on something that gm cannot rewind: a generator without a seed, the clock, a file, or state inside "
        "a library. Seed or reset that inside the callable, or pass its value as an input."
    )

    def __init__(
        self,
        model: Callable[..., Any],
        inputs: object,
        options: Options,
        device: torch.device,
        *,
        move_inputs: bool = True,
        copy_parameters: bool = False,
        parts: ModelParts | None = None,
    ) -> None:
        if not callable(model):
            raise UsageError(f"The model is a {type(model).__name__}. It must be a module or another callable.")
        self.model, self.inputs, self.options, self.device = model, Inputs.of(inputs), options, device
        self.parts = parts or ModelParts.of(model, inputs)
        self.passes, self.clock = 0, Clock()
        self.draws: Draws | None = None  # of every pass but the ordinary one, once the model is known to draw
        self.first_draw: str | None = None  # the operator, and its module
        self.unportable: str | None = None  # the first draw that stays torch's own among portable ones
        self.unwatchable: str | None = None  # why no pass can be searched for draws
        self._was_searched = self._has_misplaced_generator = self._draws_in_attention = False
        self.seeds: dict[str, str] = {}  # of the user's own generators that a pass draws from, by path
        self.reach = self.parts.reach()
        self.tensors = Tensors(self.parts, self.reach, copy_parameters=copy_parameters or "stateful" in options.allow)
        self._state = State.capture(self.parts, self.reach, device, self.tensors)
        self._given = Containers(self.inputs.containers())
        self._move_inputs = move_inputs
        self._needs_grad = options.backward or any(t.requires_grad for t in self.inputs.tensors().values())
        self._is_stateful = False
        self._weights = {name: Weight(each) for name, each in self.parts.state().items() if each.requires_grad}
        self.step_end: StepEnd | None = None  # if the model is a run of steps, which its first pass shows
        self.kernels = Kernels(device.type)
        self.has_compiled_code = self.reach.is_compiled  # or a pass has met some, as inside a `forward`
        self.upstream: Callable[[str, Tensor], Tensor] = weighting  # gives the gradient of each output

    @property
    def is_run(self) -> bool:
        return self.step_end is not None

    @property
    def way_of_drawing(self) -> tuple[bool, bool]:
        """Passes give the same while this is the same."""
        return self.draws == "torch", self._draws_in_attention

    @property
    def changes_weights(self) -> bool:
        return self._is_stateful or self.tensors.are_written

    @property
    def writes_tensors(self) -> bool:
        """Whether a pass changes the model's tensors or computes their gradients."""
        return self.changes_weights or self._needs_grad

    @property
    def may_call_kernels(self) -> bool:
        """Of those that have a formula. Compiled code hides their calls."""
        return self.kernels.have_run or (SWITCH.is_used and graphs_compiled() > 0)

    def run(self, flags: Flags) -> RealPass:
        """A generator that a lazy import or a compilation drew from once is not the model's doing."""
        self.kernels.ran, self.kernels.stood_in = set(), {}
        if SWITCH.is_used and self.reach.is_compiled:  # the compiler has to be told which kernels cannot run here
            with eagerly():
                self._run(flags)
        run = self._run(flags)
        return self._run(flags) if run.impurity and run.impurity.word == "random" else run

    def with_draws(self, ordinary: RealPass, kind: Draws, examined: Examined | None = None) -> RealPass:
        """Find out whether the model draws from torch. If so, this run and all later passes have draws of that kind.

        The value stays that of the ordinary pass. `examined` makes that pass with observers, if it can.
        """
        if self.draws != "portable" and self._was_searched:
            return ordinary
        before, self.draws, self._was_searched = self.draws, "portable", True
        try:
            was_plain, outputs = self._draws_in_attention, examined() if examined else None
            outputs = outputs or self.again(ordinary.flags)
            if self._draws_in_attention and not was_plain:
                outputs = self.again(ordinary.flags)
        except Unavailable as error:
            if before or "blunt" not in self.options.allow:
                self.draws, self._was_searched, self.unwatchable = before, False, str(error)
                raise
            self.draws = "torch" if self.first_draw else None
            return ordinary
        self.draws = before or (kind if self.first_draw else None)
        return dataclasses.replace(ordinary, outputs=outputs) if self.draws == "portable" else ordinary

    def again(
        self,
        flags: Flags = STRICT,
        *,
        device: torch.device | None = None,
        within: Sequence[Context] = (),
        change: Change | None = None,
        compiled: bool = False,
    ) -> Outputs:
        """One more pass, as a probe. `within` is entered last, around the model's own code alone.

        What the model raises becomes `Unavailable`. An error of gm's own stays as it is.
        """
        self.rewind()
        elsewhere = None if device == self.device else device
        with warnings.catch_warnings(), contextlib.nullcontext() if compiled else eagerly(self._meet_compiled_code):
            warnings.simplefilter("ignore")
            try:
                with placed(self.parts, elsewhere):
                    return self._pass(flags, elsewhere, within, change)[1]
            except Exception as error:
                if is_theirs(error):
                    raise Unavailable(brief(error)) from error
                raise

    def rewind(self) -> None:
        """Put the model and the random generators back to where they were before the first pass."""
        if self.passes:
            self._given.restore()
            self._state.restore(tensors=self.writes_tensors)

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Leave the model and the random generators as they are now, whatever passes are made inside."""
        reach, given = self.parts.reach(), Containers(self.inputs.containers())
        tensors = Tensors(self.parts, reach, copy_parameters=self._is_stateful) if self.writes_tensors else None
        state = State.capture(self.parts, reach, self.device, tensors)
        try:
            yield
        finally:
            given.restore()
            state.restore()

    def _run(self, flags: Flags) -> RealPass:
        self.rewind()
        try:
            with noticed() if self._may_train else contextlib.nullcontext():
                value, outputs = self._pass(flags, is_ordinary=True)
        except (Yields, Updates) as found:
            self._prepare_for_steps("yield" if isinstance(found, Yields) else "update")
        except RuntimeError as error:
            if "device type for generator" in str(error) and not self._has_misplaced_generator:
                self.draws, self._has_misplaced_generator = "portable", True  # which serve every device
            elif self._needs_grad or NEEDS_GRAD not in str(error):
                raise
            else:
                self._prepare_for_training()  # the model calls autograd itself
        else:
            return self._real_pass(flags, value, outputs)
        return self._run(flags)  # out here, so that what it raises is not chained to gm's own signal

    def _real_pass(self, flags: Flags, value: Any, outputs: Outputs) -> RealPass:
        impurities, self.seeds = self._state.impurities(), self._state.generators.seeds_used()
        self._is_stateful |= any(found.word == "stateful" for found in impurities)
        refused = (found for found in impurities if found.word not in self.options.allow and not self.is_run)
        return RealPass(
            flags, value, outputs, next(refused, None), frozenset(self.kernels.ran), dict(self.kernels.stood_in)
        )

    def _meet_compiled_code(self) -> None:
        self.has_compiled_code = True

    @property
    def _may_train(self) -> bool:
        """With `backward=True`, an optimizer is part of the function that is differentiated."""
        return not self.is_run and not self.options.backward

    def _prepare_for_steps(self, end: StepEnd) -> None:
        self.clock.is_run, self.step_end = True, end
        self._prepare_for_training()

    def _prepare_for_training(self) -> None:
        self._needs_grad = self._is_stateful = True
        self.rewind()
        self.tensors = Tensors(self.parts, self.reach, copy_parameters=True)
        self._state = State.capture(self.parts, self.reach, self.device, self.tensors)

    @contextlib.contextmanager
    def _portable_draws(self, device: torch.device) -> Iterator[PortableDraws]:
        draws = PortableDraws(device)
        try:
            # torch compiles nothing under a dispatch mode.
            with (
                eagerly(self._meet_compiled_code),
                plain_attention() if self._draws_in_attention else contextlib.nullcontext(),
            ):
                yield draws
        finally:
            self.first_draw = self.first_draw or draws.first
            if draws.is_fused and not self._draws_in_attention:
                self._draws_in_attention = True
            else:
                self.unportable = self.unportable or draws.unportable

    def _pass(
        self,
        flags: Flags,
        elsewhere: torch.device | None = None,
        within: Sequence[Context] = (),
        change: Change | None = None,
        *,
        is_ordinary: bool = False,
    ) -> tuple[Any, Outputs]:
        self.passes += 1
        page_out()
        has_twins = any(isinstance(each, Values) for each in within)
        self.clock.start("float64" if has_twins else "real")
        advance(self.clock)
        target = elsewhere or (self.device if self._move_inputs else None)
        made: dict[str, Tensor] = {}
        odds = Odds()

        def prepare(path: str, tensor: Tensor) -> Tensor:
            copy = laid_out_like(tensor, copy_on(tensor, target or tensor.device))
            wants_grad = self._wants_gradient(tensor)
            changed = laid_out_like(tensor, change(path, copy)) if change else copy
            made[f"input.{path}"] = (changed.detach() if changed._base is not None else changed).requires_grad_(
                wants_grad
            )
            return made[f"input.{path}"]

        device, gradients = elsewhere or self.device, None
        with float32_flags(flags), _current(device), torch.set_grad_enabled(self._needs_grad):
            inputs = self.inputs.map(prepare, target)
            driver = self.step_end and Driver(
                self.step_end, Weights(self.parts), self.options, device, within, self._step
            )
            if driver:
                within = [*driver.interceptors, *within]
                driver.informs(odds)
            with imports_last(self._state.shared), contextlib.ExitStack() as stack:
                if self.draws == "portable" and (self._has_misplaced_generator or not is_ordinary):
                    within = [odds, *within, stack.enter_context(self._portable_draws(device))]
                interceptors = [each for each in within if isinstance(each, Interceptor)]
                router = self.kernels.router(device.type, has_twins=has_twins)
                stream = Stream(self.parts, interceptors, None if driver else self._step, router)
                stream.start({path.removeprefix("input."): tensor for path, tensor in made.items()})
                for context in (*(each for each in within if not isinstance(each, Interceptor)), stream.open()):
                    stack.enter_context(context)
                if self.options.backward:  # the model may work in place, which autograd forbids on a leaf
                    inputs = inputs.map(lambda _, tensor: laid_out_like(tensor, tensor.clone()))
                handed, keeps_state = (
                    {} if driver else inputs.tensors(),
                    "stateful" in self.options.allow and not driver,
                )
                written = Writes(lambda: handed, None if change else self.inputs.tensors())
                kept = Writes(self.parts.saved_buffers if keeps_state else dict, None)
                with autocast(device, flags.autocast):
                    call = functools.partial(theirs, self.model, *inputs.args, **inputs.kwargs)
                    value = driver.take(call) if driver else call()
                    if isinstance(value, Iterator):
                        raise Yields
                stream.finish(value)
                if self.options.backward:
                    gradients = gradients_of(value, self.parts.state() | made, self.upstream)
                    stream.finish_backward(gradients)
                value, gradients, *changed = map(
                    stream.values.final, (value, gradients, written.changed(), kept.changed())
                )
        given = self.inputs.tensors()
        outputs = driver.outputs(value, given) if driver else split(value, self.options.rules, gradients, inputs=given)
        if gradients:
            outputs = outputs.with_weights(self._weights)
        if is_ordinary:
            inputs.hand_back()
        self.clock.end()
        return value, odds.added_to(with_written(outputs, *changed))

    def _wants_gradient(self, given: Tensor) -> bool:
        return given.requires_grad or (self.options.backward and is_inexact(given))

    def _step(self) -> None:
        self.clock.step()
        advance(self.clock)


def _current(device: torch.device) -> AbstractContextManager[Any]:
    """A model that makes tensors on plain `cuda` then makes them on this GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
