"""Taking a run's steps, and keeping what each of them yields."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gm.compare.outputs import split_tree
from gm.compare.rules import Rules
from gm.errors import UsageError
from gm.run.blame import theirs
from gm.run.options import Options
from gm.run.steps.progress import FirstSteps, Follower, Progress
from gm.run.steps.training import Training
from gm.run.steps.weights import Weights
from gm.run.stream import Crossing, Interceptor, unobserved
from gm.run.trace.prints import Prints, StepOutputs
from gm.run.trace.steps import StepRecorder
from gm.run.twins import Twins
from gm.schema import MAX_DEPTH
from gm.tensors.tree import flatten, items_of, with_items

MAX_STEPS = 10_000  # a golden of so many takes over 10 MB, which is the most that the default remote holds


class Yields(Exception):
    """The model turns out to be a run of steps. None of them has been taken."""


class Driver:
    """One pass of a run. `interceptors` are those that it adds to the pass's own."""

    def __init__(
        self,
        weights: Weights,
        options: Options,
        device: torch.device,
        within: Sequence[object],
        on_step: Callable[[], None] = lambda: None,
    ) -> None:
        if options.backward:
            raise UsageError("A callable that yields computes its own gradients. Remove `backward=True`.")
        self._rules, self._progress = options.rules, Progress(weights)
        self._followers = [each for each in within if isinstance(each, Follower)]
        self._count = min((each.count for each in within if isinstance(each, FirstSteps)), default=None)
        self._device, self._on_step = device, on_step
        self._exact = any(isinstance(each, Twins) for each in within)
        self._relay = _Relay(self._progress)
        self.interceptors: list[Interceptor] = [self._relay] if self._exact or self._followers else []

    def informs(self, follower: Follower) -> None:
        """Tell one more interceptor of the pass how far the run has come."""
        follower.progress = self._progress

    def take(self, steps: object) -> list[Any]:
        """What each step has yielded, as it was at that moment."""
        if not isinstance(steps, Iterator):
            raise UsageError("The model yielded in one pass and not in the next. Make it do the same each time.")
        recorder = self._recorder = StepRecorder(self._progress, self._relay.values)
        self._relay.recorder = recorder if self._exact else None
        for follower in self._followers:
            follower.progress = self._progress
        taken: list[Any] = []
        with Training(recorder, self._followers, self._device).followed(), torch.enable_grad():
            try:
                while len(taken) < (self._count or MAX_STEPS + 1):
                    taken.append(self._keep(steps, theirs(next, steps)))
            except StopIteration as end:
                if end.value is not None:
                    raise UsageError("gm checks what a run yields, and not what it returns. Yield that too.") from None
                recorder.close_run()
            finally:
                getattr(steps, "close", lambda: None)()
        if not taken:
            raise UsageError("The run ended before its first `yield`, so it checks nothing. Yield once in each step.")
        if len(taken) > MAX_STEPS:
            raise UsageError(
                f"The run has not ended after {MAX_STEPS:,} steps. End its loop sooner, or yield less often."
            )
        return taken

    def outputs(self, taken: list[Any], inputs: Mapping[str, Tensor]) -> StepOutputs:
        tree = flatten(taken)
        try:
            outputs = split_tree(tree, self._rules, inputs=inputs, is_run=True)
        except UsageError:
            if self._count is None:
                raise
            outputs = split_tree(tree, Rules(), inputs=inputs, is_run=True)  # a rule names a later step
        return StepOutputs(outputs.layout, outputs.by_path, self.prints())

    def prints(self) -> Prints:
        return self._recorder.prints()

    def _keep(self, steps: Iterator[Any], value: Any) -> Any:
        with unobserved():
            for follower in self._followers:
                follower.forward_ends(value)
                follower.step_ends(value)
        self._recorder.close_step(value)
        kept = _snapshot(value, MAX_DEPTH)
        for follower in self._followers:
            if follower.between_steps(steps, value):
                self._recorder.rebase()
        self._progress.step, self._progress.phase = self._progress.step + 1, "forward"
        self._on_step()
        return kept


class _Relay(Interceptor):
    """Tells the recorder of module calls. That is made only once the pass has placed the model's tensors."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.recorder: StepRecorder | None = None

    def module(self, crossing: Crossing, value: Any) -> Any:
        if self._progress.phase == "update":
            self._progress.phase = "forward"
        return self.recorder.module(crossing, value) if self.recorder else value


def _snapshot(value: Any, depth: int) -> Any:
    """A later step may write into what an earlier one has yielded."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    items = items_of(value) if depth else None
    if items is not None:
        return with_items(value, [(key, _snapshot(item, depth - 1)) for key, item in items])
    return value.copy() if hasattr(value, "__array_interface__") and hasattr(value, "copy") else value
