"""Following the backward passes, optimizers and gradient scalers of a run, which is the user's own code."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.optim import Optimizer

from gm.environment.flags import autocast, autocast_dtype
from gm.run.blame import theirs
from gm.run.dispatch import unobserved
from gm.run.settings import setting
from gm.run.steps.made import MadeModules, after
from gm.run.steps.progress import Follower
from gm.run.steps.updates import SCALER, by_the_profiler
from gm.run.trace.steps import StepRecorder
from gm.tensors.kinds import is_transformed
from gm.tensors.tree import tensors_in

# A script's process groups are never freed. gloo's waits for its threads while it holds Python's lock, and they may
# need that lock to free a tensor that gm has seen.
_GROUPS: list[object] = []


class Training:
    """Backward passes and optimizers run outside gm's autocast, as torch's own recipe has them."""

    def __init__(self, recorder: StepRecorder, followers: Sequence[Follower], device: torch.device) -> None:
        self._recorder, self._followers, self._device = recorder, followers, device
        self._progress, self._weights = recorder.progress, recorder.weights
        self._made = MadeModules()
        self._updates: list[contextlib.ExitStack] = []  # one for each optimizer that is in its `step`

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._made.watched())
            stack.enter_context(setting(torch.autograd, "backward", self._backward(torch.autograd.backward)))
            stack.enter_context(setting(torch.autograd, "grad", self._grad(torch.autograd.grad)))
            stack.enter_context(after(Optimizer, "add_param_group", self._adopt))
            stack.enter_context(setting(SCALER, "scale", self._scale(SCALER.scale)))
            if self._weights.appear_late and dist.is_available():
                stack.enter_context(setting(dist, "destroy_process_group", self._leave(dist.destroy_process_group)))
            try:
                from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
            except ImportError:  # torch 1.13 has no such hooks
                stack.enter_context(by_the_profiler(self._tell_of, lambda _: None))
            else:
                stack.callback(register_optimizer_step_pre_hook(self._before_update).remove)
                stack.callback(register_optimizer_step_post_hook(self._after_update).remove)
            try:
                yield
            finally:
                while self._updates:  # an optimizer has raised
                    self._after_update()

    def _backward(self, original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            with self._differentiating(tensors, args[0] if args else kwargs.get("grad_tensors")) as is_outermost:
                theirs(original, tensors, *args, **kwargs)
            if is_outermost:
                self._take_gradients(lambda tensor: tensor.grad if tensor.is_leaf else None)

        return backward

    def _grad(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            inputs = tuple(inputs) if isinstance(inputs, Iterator) else inputs
            with self._differentiating(
                outputs, args[0] if args else kwargs.get("grad_outputs"), is_aside=True
            ) as is_outermost:
                found = theirs(original, outputs, inputs, *args, **kwargs)
            if is_outermost and isinstance(found, tuple):
                by_tensor = dict(zip(map(id, tensors_in(inputs)), found, strict=False))
                self._take_gradients(lambda tensor: by_tensor.get(id(tensor)))
            return found

        return grad

    def _gradients(self, gradient_of: Callable[[Tensor], Tensor | None]) -> dict[str, Tensor]:
        found = ((name, gradient_of(tensor)) for name, tensor in self._weights.compared().items())
        return {name: each for name, each in found if each is not None and self._weights.can_read(each)}

    def _take_gradients(self, gradient_of: Callable[[Tensor], Tensor | None]) -> None:
        gradients = self._gradients(gradient_of)
        if not self._weights.read_at_update:
            self._recorder.take_gradients(gradients, self._progress.scale)
        with unobserved():
            for follower in self._followers:
                follower.backward_ends(gradients)
        self._progress.scale = 1.0

    @contextlib.contextmanager
    def _differentiating(self, roots: Any, upstream: Any, *, is_aside: bool = False) -> Iterator[bool]:
        """A checkpoint starts a backward pass inside another, and a compiler one on tensors that have no values."""
        if self._progress.phase == "backward" or any(map(is_transformed, tensors_in(roots))):
            yield False
            return
        self._recorder.close_round()
        if made := [] if self._weights.appear_late else self._made.new_roots():
            self._weights.adopt_modules(made)
            self._recorder.adopt(())
        self._recorder.take_loss(roots, upstream, is_aside=is_aside)
        with unobserved():
            for follower in self._followers:
                follower.forward_ends(None if self._progress.is_scaled else roots)  # a device may lack a scaler
        self._progress.phase = "backward"
        try:
            with autocast(self._device, None):
                yield True
        finally:
            self._progress.phase = "update"

    def _leave(self, original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def destroy_process_group(group: Any = None) -> None:
            own: Any = dist.distributed_c10d
            _GROUPS.extend(own._world.pg_map if hasattr(own, "_world") else own._pg_map)
            if group is None:  # no shard can be gathered after that
                self._recorder.close_run()
            theirs(original, group)

        return destroy_process_group

    def _adopt(self, optimizer: Optimizer) -> None:
        self._weights.have_optimizer = True
        self._recorder.settle()  # a resume may be about to replace the models
        self._recorder.adopt(optimizer.param_groups[-1]["params"])

    def _scale(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def scale(scaler: Any, outputs: Any) -> Any:
            scaled = theirs(original, scaler, outputs)
            if scaler.is_enabled():
                with unobserved():
                    self._progress.is_scaled, self._progress.scale = True, scaler.get_scale()
            return scaled

        return scale

    def _tell_of(self, optimizer: Optimizer) -> None:
        for follower in self._followers:
            follower.update_starts(optimizer)

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        stack, dtype = contextlib.ExitStack(), autocast_dtype(self._device.type)
        self._updates.append(stack)
        stack.enter_context(autocast(self._device, None))
        if self._progress.phase == "forward":
            self._progress.phase = "update"
        untold = [optimizer] if self._followers and len(self._updates) == 1 else []

        def tell() -> None:
            while untold:
                self._tell_of(untold.pop())

        if not callable(args[1] if len(args) > 1 else kwargs.get("closure")):
            tell()
        if self._weights.read_at_update:
            own = {id(each) for group in optimizer.param_groups for each in group["params"]}
            self._recorder.take_gradients(self._gradients(lambda tensor: tensor.grad if id(tensor) in own else None))

        def followed(closure: Any) -> Any:
            """A closure runs the forward and the backward pass, and so comes before the update."""

            def run(*given: Any, **named: Any) -> Any:
                with autocast(self._device, dtype) if dtype else contextlib.nullcontext():
                    loss = theirs(closure, *given, **named)
                tell()
                return loss

            return run if callable(closure) and (dtype or untold) else closure

        named = {name: followed(value) if name == "closure" else value for name, value in kwargs.items()}
        return (args[0], *map(followed, args[1:2]), *args[2:]), named

    def _after_update(self, *_: object) -> None:
        self._updates.pop().close()
