"""One of the two computations, and its passes."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from gm.compare.comparators.base import tensors_of
from gm.compare.outputs import Outputs
from gm.environment.detect import CPU
from gm.environment.flags import AUTOCAST_DTYPES, STRICT, Flags
from gm.environment.memory import fits
from gm.errors import GmError, UsageError
from gm.limits import FLOAT32_UNIT, TF32_UNIT
from gm.run.blame import Unavailable, brief, is_theirs, theirs
from gm.run.compiler import fresh_compiler
from gm.run.decisions import Decisions, Replay
from gm.run.float64 import Float64
from gm.run.inputs import Inputs
from gm.run.model_parts import ModelParts
from gm.run.nudge import Nudge
from gm.run.operators import Call
from gm.run.options import Options
from gm.run.runner import Context, Runner
from gm.run.settings import setting
from gm.run.state import GlobalRandom
from gm.run.stream import Interceptor, Proceed
from gm.same.handing import Given, Handing, handings
from gm.same.variations import AS_GIVEN, NanInNewMemory, Variation
from gm.tensors.kinds import SIXTEEN_BITS, has_memory, is_inexact, is_narrow, unit_of
from gm.tensors.tree import flatten, leaves_as_given

# How much of a side runs in float64. part: all but some kernels. none: not its result, as in another library.
Sight = Literal["whole", "part", "none"]


class _TidyRunner(Runner):
    """It rewinds after a pass and not before, since the other side may share modules and random generators."""

    variation = AS_GIVEN
    only_marked = False  # only the inputs that require a gradient get one
    ordinary: Outputs  # with torch's own draws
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
        self.ordinary = _compared(run.outputs)
        return self.with_draws(run, "portable").outputs if has_drawn or self.seeds else self.ordinary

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

    def _prepare_for_steps(self) -> None:
        raise UsageError("It returns an iterator. Collect its values, as in `lambda x: list(steps(x))`.")

    def _wants_gradient(self, given: Tensor) -> bool:
        return given.requires_grad if self.only_marked else super()._wants_gradient(given)


class Side:
    """Made by `started`, which has run it once."""

    def __init__(self, name: str, runner: _TidyRunner, flags: Flags, real: Outputs | None = None) -> None:
        self.name, self.runner, self.flags = name, runner, flags
        self.real = real or runner.again(flags, compiled=True)
        self.float64 = Float64(runner, runner.device, flags.autocast)
        self.float64.has_scores = False
        self._leaks = _Leaks()
        self.float64.guests.append(self._leaks)

    def varied(self, variation: Variation, inputs: Inputs) -> Side:
        """`inputs` are the variation's. It raises `Unavailable` if the side refuses it."""
        if variation.fills and self.sight == "whole" and not self._leaks.has_blanks:  # watching a pass slows it
            variation = dataclasses.replace(variation, fills=False)
        runner = copy.copy(self.runner)
        runner.variation, runner.inputs, runner.upstream = variation, inputs, variation.gradient
        if variation.no_grad:
            runner.options, runner._needs_grad = runner.options.without_gradients(), False
        if variation.is_second:
            runner.model = functools.partial(_second_call, runner.model, self.runner.inputs, runner.options.backward)
        return Side(self.name, runner, self.flags)

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why it does not run in float64."""
        try:
            self.float64.run()
        except Unavailable as error:
            return str(error)
        return None

    @functools.cached_property
    def sight(self) -> Sight:
        if self.obstacle or self._leaks.is_result:
            return "none"
        run = self.float64.run()
        return "part" if run.unseen or run.in_float32 or run.replaced or self._leaks.has_any else "whole"

    @property
    def exact(self) -> Outputs:
        """Its result with as few roundings as can be had."""
        return self.real if self.sight == "none" else self.float64.run().outputs

    @functools.cached_property
    def unit(self) -> float:
        """Of the coarsest rounding that its dtypes and flags announce."""
        tensors = [each for output in self.real for each in tensors_of(output.fields).values()]
        dtypes: list[torch.dtype | None] = [each.dtype for each in tensors if each.dtype in SIXTEEN_BITS]
        if self.obstacle or self.sight != "none":
            weights = self.runner.parts.short_precision()
            dtypes += [each.dtype for each in self.runner.inputs.tensors().values() if each.dtype in SIXTEEN_BITS]
            dtypes += [self.flags.autocast, AUTOCAST_DTYPES[weights] if weights else None]
        of_products = {"high": TF32_UNIT, "medium": unit_of(torch.bfloat16)}.get(self.flags.matmul, FLOAT32_UNIT)
        return max([of_products, *map(unit_of, filter(None, dtypes))])

    def nudged(self, nudge: Nudge, within: Sequence[Context] = ()) -> Outputs:
        """In float64 from other last bits, with the same decisions."""
        return self.float64.again([*within, Replay(self.float64.run().decisions.taken)], nudge)

    def after_its_ties(self) -> Outputs | None:
        """`exact` with the decisions of the real pass, if rounding has tipped one."""
        if self.sight == "none" or not self.float64.run().decisions.taken:
            return None
        with contextlib.suppress(Unavailable):
            self.runner.again(self.flags, within=[decisions := Decisions()])
            outputs, tipped = self.float64.replaying(decisions.taken)
            return outputs if tipped else None
        return None


@contextlib.contextmanager
def started(
    name: str,
    model: Callable[..., Any],
    given: Given,
    options: Options,
    flags: Flags | None = None,
    parts: ModelParts | None = None,
) -> Iterator[Side]:
    """`flags` are torch's own by default. Afterwards the model and the random generators are as they were."""
    if not callable(model):
        hint = " To compare two values, use gm.assert_close." * isinstance(model, (Tensor, tuple, list, dict))
        raise UsageError(f"`{name}` is a {type(model).__name__}. It must be a module or another callable.{hint}")
    parts, tensors = parts or ModelParts.of(model, given.inputs), Inputs.of(given.inputs).tensors().values()
    weights = list(parts.state().values())
    device = next((each.device for each in weights or tensors if each.device.type != "cpu"), CPU)
    copies = fits(sum(each.numel() * each.element_size() for each in weights), device)
    options = dataclasses.replace(options, allow=frozenset({"random"}))
    runner = _TidyRunner(model, given.inputs, options, device, move_inputs=False, copy_parameters=copies, parts=parts)
    runner.upstream, runner.only_marked = AS_GIVEN.gradient, any(each.requires_grad for each in tensors)
    flags = flags or _without_default_tf32(Flags.current(device))
    try:
        with fresh_compiler(resets=runner.reach.is_compiled):
            yield Side(name, runner, flags, _first_pass(name, runner, given, flags))
    finally:
        runner.restore()


def _first_pass(name: str, runner: _TidyRunner, given: Given, flags: Flags) -> Outputs:
    """With the first way of handing over the inputs that the side takes.

    NumPy's functions take tensors too, and then methods such as `std` are torch's. Such a side gets arrays if it can.
    """
    model, errors = runner.model, list[tuple[Handing, Exception]]()
    doubtful: tuple[Any, Outputs] | None = None
    for handing in handings(given, runner.parts):
        runner.model = functools.partial(_handed, model, handing.change) if handing.change else model
        try:
            with _seen_by_numpy() as seen:
                outputs = runner.first(flags)
            if handing.change or runner.parts.roots or not seen:
                return outputs
            doubtful = runner.model, outputs
        except GmError as error:
            raise UsageError(f"`{name}` cannot be compared. {error}") from error.__cause__
        except Unavailable as error:
            problem = f"`{name}` draws random numbers, and gm cannot give it the other side's: {error}."
            raise UsageError(problem) from error
        except Exception as error:
            if not is_theirs(error):
                raise
            errors.append((handing, error))
    if doubtful:
        runner.model, outputs = doubtful
        return outputs
    (_, first), (handing, last) = errors[0], errors[-1]
    also = f"\n  Given the inputs {handing.words}, it raised {brief(last)}" * (brief(first) != brief(last))
    raise GmError(f"`{name}` raised {brief(first)}{also}") from first


@contextlib.contextmanager
def _seen_by_numpy() -> Iterator[list[None]]:
    seen, original = list[None](), Tensor.__array__

    def as_array(*args: Any, **kwargs: Any) -> Any:
        seen.append(None)
        return theirs(original, *args, **kwargs)

    with setting(Tensor, "__array__", as_array):
        yield seen


class _Leaks(Interceptor):
    """Notes the values that leave torch, and so lose their twins, and memory that is left blank."""

    is_outermost = True

    def __init__(self) -> None:
        self.has_any = self.is_result = self.has_blanks = False

    def operator(self, call: Call, proceed: Proceed) -> Any:
        self.has_blanks |= "empty" in call.operator.name
        return proceed(call)

    def escape(self, tensor: Tensor, module: str | None, *, is_copy: bool) -> Tensor:
        self.has_any |= is_inexact(tensor) and not is_copy
        return tensor

    def result(self, value: Any) -> None:
        tree, given = flatten(value), leaves_as_given(value)
        floats = [each for path, each in given.items() if is_inexact(tree.leaves[path])]
        lost = [self._is_lost(each) for each in floats if not isinstance(each, (float, complex))]
        self.has_any, self.is_result = self.has_any or any(lost), bool(lost) and all(lost)

    def _is_lost(self, leaf: object) -> bool:
        if not isinstance(leaf, Tensor):
            return True
        return is_narrow(leaf) and has_memory(leaf) and bool(leaf.numel()) and is_narrow(self.values.of(leaf))


def _compared(outputs: Outputs) -> Outputs:
    """The odds behind a sample are no part of the result."""
    return Outputs(outputs.layout, {each.path: each for each in outputs if each.site.role != "odds"})


def _without_default_tf32(flags: Flags) -> Flags:
    """cuDNN's is on unless it is switched off, so a convolution would round far worse than the same sum of products."""
    return dataclasses.replace(flags, cudnn_tf32=flags.cudnn_tf32 and flags.matmul != "highest")


def _handed(model: Callable[..., Any], change: Callable[[str, Tensor], Any], /, *args: Any, **kwargs: Any) -> Any:
    inputs = Inputs(args, kwargs).map(change)
    return theirs(model, *inputs.args, **inputs.kwargs)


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
