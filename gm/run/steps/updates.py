"""The steps of a function that trains and does not yield. Each ends at an optimizer's step.

Optimizers that share one backward pass share a step. What the function returns belongs to the last step.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from gm.run.blame import theirs
from gm.run.settings import setting

SCALER = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
Listener = Callable[[Optimizer], None]


class Updates(BaseException):
    """The model is about to step an optimizer. No `except Exception` of a trainer's may catch this."""


def noticed() -> contextlib.AbstractContextManager[None]:
    """Raises `Updates` as the first optimizer is about to step."""

    def stop(_: Optimizer) -> NoReturn:
        raise Updates

    return _hooks(stop, lambda _: None)


@contextlib.contextmanager
def after_each(listener: Listener) -> Iterator[None]:
    """Also after a step that a GradScaler skips, since other rounding would not skip it. Nested ones count once."""
    running: list[Optimizer] = []
    original, count = SCALER.step, 0

    def end(optimizer: Optimizer) -> None:
        nonlocal count
        del running[-1:]
        if not running:
            count += 1
            listener(optimizer)

    @functools.wraps(original)
    def step(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        before, result = count, theirs(original, scaler, optimizer, *args, **kwargs)
        if count == before and not running:
            listener(optimizer)
        return result

    with _hooks(running.append, end), setting(SCALER, "step", step):
        yield


@contextlib.contextmanager
def _hooks(before: Listener, after: Listener) -> Iterator[None]:
    hooks: Any = sys.modules["torch.optim.optimizer"]
    if not hasattr(hooks, "register_optimizer_step_pre_hook"):
        with by_the_profiler(before, after):
            yield
        return
    with (
        hooks.register_optimizer_step_pre_hook(lambda optimizer, *_: before(optimizer)),
        hooks.register_optimizer_step_post_hook(lambda optimizer, *_: after(optimizer)),
    ):
        yield


def by_the_profiler(before: Listener, after: Listener) -> contextlib.AbstractContextManager[None]:
    """torch 1.13 has no hooks, and labels each step for its profiler."""
    original = torch.autograd.profiler.record_function

    @contextlib.contextmanager
    def around(optimizer: Optimizer, label: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
        with label:
            before(optimizer)
            yield
            after(optimizer)

    def record_function(name: str, *args: Any) -> Any:
        if not name.startswith("Optimizer.step#"):
            return original(name, *args)
        callers = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe(1)))  # some may be like this one
        return around(next(each["obj"] for each in callers if "obj" in each), original(name, *args))

    return setting(torch.autograd.profiler, "record_function", record_function)
