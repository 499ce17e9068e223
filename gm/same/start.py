"""Making a `Side` of a callable, and putting everything back afterwards."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from gm.compare.outputs import Outputs
from gm.environment.detect import CPU
from gm.environment.flags import Flags
from gm.environment.memory import fits
from gm.errors import GmError, UsageError
from gm.run.blame import Unavailable, brief, is_theirs, theirs
from gm.run.compiler import fresh_compiler
from gm.run.inputs import Inputs
from gm.run.model_parts import ModelParts
from gm.run.options import Options
from gm.run.settings import setting
from gm.same.handing import Given, Handing, handings
from gm.same.runner import SideRunner
from gm.same.side import Side
from gm.same.variations import AS_GIVEN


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
    runner = SideRunner(model, given.inputs, options, device, move_inputs=False, copy_parameters=copies, parts=parts)
    runner.upstream, runner.only_marked = AS_GIVEN.gradient, any(each.requires_grad for each in tensors)
    runner.kernels.are_trusted = False  # a kernel is what is being compared, and no formula may speak for it
    flags = flags or _without_default_tf32(Flags.current(device))
    try:
        with fresh_compiler(resets=runner.reach.is_compiled):
            yield Side(name, runner, flags, _first_pass(name, runner, given, flags))
    finally:
        runner.restore()


def _first_pass(name: str, runner: SideRunner, given: Given, flags: Flags) -> Outputs:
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
            if not (errors or doubtful):
                raise UsageError(f"`{name}` cannot be compared. {error}") from error.__cause__
            errors.append((handing, error))  # it is about a way that gm chose, and must not hide the side's own error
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


def _without_default_tf32(flags: Flags) -> Flags:
    """cuDNN's is on unless it is switched off, so a convolution would round far worse than the same sum of products."""
    return dataclasses.replace(flags, cudnn_tf32=flags.cudnn_tf32 and flags.matmul != "highest")


def _handed(model: Callable[..., Any], change: Callable[[str, Tensor], Any], /, *args: Any, **kwargs: Any) -> Any:
    inputs = Inputs(args, kwargs).map(change)
    return theirs(model, *inputs.args, **inputs.kwargs)
