"""Taking a run's steps, and keeping what each of them gives."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.optim import Optimizer

from gm.compare.outputs import Outputs, split_tree
from gm.compare.rules import Rules
from gm.errors import UsageError
from gm.run.blame import theirs
from gm.run.dispatch import unobserved
from gm.run.options import Options
from gm.run.settings import setting
from gm.run.steps import updates
from gm.run.steps.evaluations import Evaluations
from gm.run.steps.progress import FirstSteps, Follower, Progress
from gm.run.steps.timings import is_timing, timings_marked
from gm.run.steps.training import Training
from gm.run.steps.weights import Weights
from gm.run.stream import Crossing, Interceptor, Values
from gm.run.trace.clues import Clues
from gm.run.trace.prints import Prints, StepOutputs
from gm.run.trace.steps import StepRecorder
from gm.run.twins import Twins
from gm.schema import MAX_DEPTH
from gm.tensors.tree import Tree, flatten, items_of, mapped, with_items

MAX_STEPS = 10_000  # a golden of so many takes over 10 MB, which is the most that the default remote holds
# What ends a step. call: an outermost module's, in a script. either: an update, if the script has an optimizer by then.
StepEnd = Literal["yield", "update", "call", "either"]


class Yields(Exception):
    """The model turns out to be a run of steps. None of them has been taken."""


class NoSteps(UsageError):
    """A program that does not yield has ended before its first step."""


class _Enough(BaseException):
    """Ends a function that does not yield. No `except Exception` of a trainer's may catch this."""


class Driver:
    """One pass of a run. `interceptors` are those that it adds to the pass's own."""

    def __init__(
        self,
        end: StepEnd,
        weights: Weights,
        options: Options,
        device: torch.device,
        within: Sequence[object],
        on_step: Callable[[], None] = lambda: None,
    ) -> None:
        if options.backward:
            raise UsageError("A callable that yields computes its own gradients. Remove `backward=True`.")
        self._end, self._rules, self._progress = end, options.rules, Progress(weights)
        self._followers = [each for each in within if isinstance(each, Follower)]
        self._count = min((each.count for each in within if isinstance(each, FirstSteps)), default=None)
        self._device, self._on_step = device, on_step
        self._exact = any(isinstance(each, Twins) for each in within)
        self._relay = _Relay(self._progress)
        self._updated: list[Optimizer] = []  # in the last step
        is_heard = self._exact or self._followers or weights.appear_late
        self._clues, self._evaluations = Clues(), Evaluations()
        own = [*[self._clues] * self._exact, *[self._evaluations] * weights.appear_late]
        self._followers += own
        self.interceptors: list[Interceptor] = [self._relay, *own] if is_heard else []

    def informs(self, follower: Follower) -> None:
        """Tell one more interceptor of the pass how far the run has come."""
        follower.progress = self._progress

    def take(self, call: Callable[[], object]) -> Any:
        """What each step has yielded, as it was at that moment. Or else what the function returns."""
        steps = call() if self._end == "yield" else steps_of(call)
        if not isinstance(steps, Iterator):
            raise UsageError("The model yielded in one pass and not in the next. Make it do the same each time.")
        recorder = self._recorder = self._clues.recorder = StepRecorder(self._progress, self._relay.values)
        self._relay.recorder, self._relay.keeps_modules = recorder, self._exact
        for follower in self._followers:
            follower.progress = self._progress
        with Training(recorder, self._followers, self._device).followed(), torch.enable_grad():
            try:
                value = self._by_yields(steps) if self._end == "yield" else self._by_events(steps)
            finally:
                getattr(steps, "close", lambda: None)()
        if self._progress.step > MAX_STEPS:
            how = ", or yield less often" * (self._end == "yield")
            raise UsageError(f"The run has not ended after {MAX_STEPS:,} steps. End its loop sooner{how}.")
        return value

    def outputs(self, value: Any, inputs: Mapping[str, Tensor]) -> StepOutputs:
        tree, prints = flatten(checked_part_of(value)), self.prints()
        try:
            outputs = run_outputs(self._end, tree, prints, self._rules, inputs)
        except UsageError:
            if self._count is None:
                raise
            outputs = run_outputs(self._end, tree, prints, Rules(), inputs)  # a rule names a later step
        if self._end != "update":
            return outputs
        own = StepOutputs(outputs.layout, {} if self._is_cut_short else outputs.by_path, prints, returns=True)
        return own.with_what_steps_show()

    def prints(self) -> Prints:
        return dataclasses.replace(self._recorder.prints(), evaluations=self._evaluations.by_step())

    @property
    def _is_cut_short(self) -> bool:
        return self._progress.step >= (self._count or MAX_STEPS + 1)

    def _by_yields(self, steps: Iterator[Any]) -> list[Any]:
        taken = []
        try:
            while not self._is_cut_short:
                taken.append(self._keep(steps, theirs(next, steps)))
        except StopIteration as end:
            if end.value is not None:
                raise UsageError("gm checks what a run yields, and not what it returns. Yield that too.") from None
            self._close_run()
        if not taken:
            raise UsageError("The run ended before its first `yield`, so it checks nothing. Yield once in each step.")
        return taken

    def _by_events(self, steps: Iterator[Any]) -> Any:
        """What the function returns, or else each outermost module's output."""
        taken, values = [], self._relay.values

        def after_call(output: Any) -> None:
            if self._end == "either":
                self._end = "update" if self._recorder.weights.have_optimizer else "call"
            if self._end == "call":
                with unobserved():
                    taken.append(_values_in(output, values))
                self._end_step(output)

        self._relay.after_call = after_call
        is_script = self._recorder.weights.appear_late  # which returns nothing
        with updates.after_each(self._after_update), contextlib.nullcontext() if is_script else timings_marked():
            value = self._to_its_end(steps)
        if self._end == "update" and not self._is_cut_short:
            self._tell(value, self._progress.step - 1)  # the result belongs to the last step
        return value if self._end == "update" else taken

    def _to_its_end(self, steps: Iterator[Any]) -> Any:
        try:
            theirs(next, steps)
        except _Enough:
            return None
        except StopIteration as end:
            if not self._progress.step:
                raise NoSteps(
                    "The model stepped an optimizer in one pass and not in the next. Make it do so each time."
                ) from None
            self._close_run()
            return end.value
        raise Yields

    def _after_update(self, optimizer: Optimizer) -> None:
        """Several optimizers may share one backward pass, and so one step."""
        if self._end == "call":
            raise updates.Updates
        self._end = "update"
        if self._updated and optimizer not in self._updated and not self._recorder.has_gradients:
            self._updated.append(optimizer)
            self._recorder.extend_step()
            self._progress.phase = "forward"
            return
        self._updated = [optimizer]
        self._end_step(self._recorder.loss())

    def _end_step(self, value: Any) -> None:
        self._keep(iter(()), value)
        if self._is_cut_short:
            raise _Enough

    def _keep(self, steps: Iterator[Any], value: Any) -> Any:
        self._tell(value, self._progress.step)
        self._recorder.close_step(value)
        kept = _snapshot(value, MAX_DEPTH) if self._end == "yield" else None
        for follower in self._followers:
            if follower.between_steps(steps, value):
                self._recorder.rebase()
        self._progress.step, self._progress.phase = self._progress.step + 1, "forward"
        self._on_step()
        return kept

    def _close_run(self) -> None:
        self._recorder.close_run()
        with unobserved():
            for follower in self._followers:
                follower.run_ends()

    def _tell(self, value: Any, step: int) -> None:
        with unobserved(), setting(self._progress, "step", step):
            for follower in self._followers:
                follower.forward_ends(value)
                follower.step_ends(value)


def steps_of(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Generator[Any, None, Any]:
    """Any model as a generator. That of a function which does not yield only returns."""
    value = theirs(model, *args, **kwargs)
    return (yield from value) if isinstance(value, Iterator) else value


def checked_part_of(value: Any) -> Any:
    """Of what a run gives. A module's weights have been followed already."""
    return mapped(lambda leaf: None if is_timing(leaf) or isinstance(leaf, (nn.Module, Optimizer)) else leaf, value)


def run_outputs(end: StepEnd, tree: Tree, prints: Prints, rules: Rules, inputs: Mapping[str, Tensor]) -> StepOutputs:
    """What a function returns keeps its paths, and belongs to the last step."""
    found: Outputs = split_tree(tree, rules, inputs=inputs, is_run=end != "update")
    found = found.in_step(len(prints.values) - 1) if end == "update" else found
    return StepOutputs(found.layout, found.by_path, prints, returns=end == "update")


class _Relay(Interceptor):
    """Tells the recorder of module calls. That is made only once the pass has placed the model's tensors."""

    recorder: StepRecorder
    keeps_modules = False

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.after_call: Callable[[Any], None] | None = None  # of an outermost module

    def module(self, crossing: Crossing, value: Any) -> Any:
        if self._progress.phase == "update":
            self._progress.phase = "forward"
        if crossing.caller is None and not crossing.leaving and torch.is_grad_enabled():
            self.recorder.settle(starts_step=True)
        return self.recorder.module(crossing, value) if self.keeps_modules else value

    def returned(self, value: Any) -> None:
        if self.after_call and self._progress.phase != "backward":
            self.after_call(value)

    def appear(self, tensors: Sequence[Tensor]) -> None:
        self.recorder.take_in(tensors)


def _values_in(output: Any, values: Values) -> Any:
    """A script cannot be asked to return something else, so an object such as a distribution gives its tensors."""

    def kept(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return values.of(leaf).detach().clone()
        if isinstance(leaf, (int, float)) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"):
            return _snapshot(leaf, 0)
        held = getattr(leaf, "__dict__", {}).items()
        return {name: kept(each) for name, each in held if isinstance(each, (Tensor, Distribution))} or None

    return mapped(kept, output)


def _snapshot(value: Any, depth: int) -> Any:
    """A later step may write into what an earlier one has yielded."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    items = items_of(value) if depth else None
    if items is not None:
        return with_items(value, [(key, _snapshot(item, depth - 1)) for key, item in items])
    return value.copy() if hasattr(value, "__array_interface__") and hasattr(value, "copy") else value
