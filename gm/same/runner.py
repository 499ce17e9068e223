"""The passes of one side, which leave no trace for the other."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gm.compare.outputs import Outputs
from gm.environment.flags import STRICT, Flags
from gm.errors import UsageError
from gm.run.blame import theirs
from gm.run.blanks import NanInNewMemory
from gm.run.inputs import Inputs
from gm.run.runner import Context, Runner
from gm.run.state import GlobalRandom
from gm.run.steps.drive import StepEnd
from gm.same.variations import AS_GIVEN, Variation


class SideRunner(Runner):
    """It rewinds after a pass and not before, since the other side may share modules and random generators."""

    variation = AS_GIVEN
    only_marked = False  # only the inputs that require a gradient get one
    _is_used = False  # a pass has been made since the last rewind

    def first(self, flags: Flags) -> Outputs:
        """The ordinary pass, or one with portable draws if the model draws."""
        random = GlobalRandom(torch.device("cuda") if torch.cuda.is_initialized() else self.device)
        try:
            run = self.run(flags)
        except BaseException:
            self.restore()
            raise
        finally:
            has_drawn = random.impurity() is not None
            self.rewind()
            random.restore()
        return _compared((self.with_draws(run, "portable") if has_drawn or self.seeds else run).outputs)

    def varied(self, variation: Variation, inputs: Inputs) -> SideRunner:
        runner = copy.copy(self)
        runner.variation, runner.inputs, runner.upstream = variation, inputs, variation.gradient
        if variation.no_grad:
            runner.options, runner._needs_grad = self.options.without_gradients(), False
        if variation.is_second:
            runner.model = functools.partial(_second_call, self.model, self.inputs, runner.options.backward)
        return runner

    def again(self, flags: Flags = STRICT, *, within: Sequence[Context] = (), **options: Any) -> Outputs:
        filling = [NanInNewMemory()] * self.variation.fills
        try:
            return _compared(super().again(flags, within=[*filling, *within], **options))
        finally:
            self.rewind()

    def rewind(self) -> None:
        if self._is_used:
            self._is_used = False
            super().rewind()

    def restore(self) -> None:
        """Also the tensors that no ordinary pass has changed."""
        self._state.restore()

    def _pass(self, *args: Any, **kwargs: Any) -> tuple[Any, Outputs]:
        self._is_used = True
        return super()._pass(*args, **kwargs)

    @property
    def _may_train(self) -> bool:
        return False

    def _prepare_for_steps(self, end: StepEnd) -> None:
        raise UsageError("It returns an iterator. Collect its values, as in `lambda x: list(steps(x))`.")

    def _wants_gradient(self, given: Tensor) -> bool:
        return given.requires_grad if self.only_marked else super()._wants_gradient(given)


def _compared(outputs: Outputs) -> Outputs:
    """The odds behind a sample are no part of the result."""
    return Outputs(outputs.layout, {each.path: each for each in outputs if each.site.role != "odds"})


def _second_call(model: Callable[..., Any], first: Inputs, has_backward: bool, /, *args: Any, **kwargs: Any) -> Any:
    """A further call before the backward pass shows what that takes from a workspace which all calls share."""
    now = Inputs(args, kwargs).tensors()

    def call_with_the_first() -> None:
        own = first.map(
            lambda path, each: each.detach().to(now[path], copy=True).requires_grad_(now[path].requires_grad)
        )
        own = own.map(lambda _, each: each.clone() if each.requires_grad else each)
        theirs(model, *own.args, **own.kwargs)

    call_with_the_first()
    value = theirs(model, *args, **kwargs)
    if has_backward:
        call_with_the_first()
    return value
