"""Running a kernel's formula on copies of one call's arguments: in their own dtypes, or with twins."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gm.environment.flags import autocast, autocast_dtype
from gm.errors import UsageError
from gm.run.blame import Unavailable, brief, is_theirs, theirs
from gm.run.blanks import NanInNewMemory
from gm.run.compiler import eagerly
from gm.run.decisions import Decisions, Replay, SteadyOrder
from gm.run.dispatch import unobserved
from gm.run.draws.interceptor import is_draw
from gm.run.exact import Exact
from gm.run.kernels.arguments import Part, results_in, with_tensors
from gm.run.kernels.routing import KernelCall, formulas_only
from gm.run.model_parts import ModelParts
from gm.run.nudge import Nudge
from gm.run.operators import Call
from gm.run.stream import Interceptor, Proceed, Stream
from gm.run.twins import Twins
from gm.tensors.kinds import bits_of, copy_on, float64_device, has_memory, laid_out_like


class NoFormula(UsageError):
    """The formula cannot stand for its kernel."""


class Snapshot:
    """A call as it was about to be made."""

    def __init__(self, call: KernelCall) -> None:
        self.kernel, tensors = call.kernel, call.tensors()
        self.tensors = {name: copy_of(tensor) for name, tensor in tensors.items()}
        self.wanted = {name for name, tensor in tensors.items() if tensor.requires_grad}
        self._arguments = with_tensors((call.args, call.kwargs), tensors, self.tensors)
        devices = [each.device for each in tensors.values()]
        self.device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
        self.autocast, self.has_grad = autocast_dtype(self.device.type), torch.is_grad_enabled()

    def arguments(self, tensors: Mapping[str, Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return with_tensors(self._arguments, self.tensors, tensors)

    def changed_in(self, tensors: Mapping[str, Tensor]) -> list[str]:
        return [name for name, tensor in tensors.items() if has_changed(self.tensors[name], tensor)]


@dataclass(frozen=True)
class Evaluation:
    values: dict[Part, Any]  # its results, the arguments that it has changed, and the gradients
    differentiable: frozenset[Part]


class Formula:
    """Of one call. With `upstream`, each evaluation has a backward pass, to the arguments and to the `leaves`."""

    def __init__(
        self,
        snapshot: Snapshot,
        upstream: Mapping[Part, Tensor] | None = None,
        leaves: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.snapshot, self._upstream, self._leaves = snapshot, upstream or {}, leaves or {}
        self._decisions = Decisions()

    @functools.cached_property
    def plain(self) -> Evaluation:
        """What it leaves unwritten is NaN, and zero in `exact`."""
        return self._evaluate([NanInNewMemory(), *[_NoDraws(self.snapshot.kernel.name)] * (not self._upstream)])

    @functools.cached_property
    def exact(self) -> Evaluation:
        found = self._evaluate([twins := Twins(), self._decisions, SteadyOrder(), Exact()])
        if twins.unseen.by_module():
            name = self.snapshot.kernel.name
            raise NoFormula(f"The formula of {name} runs a kernel that gm cannot see. Write it in plain torch code.")
        return found

    @property
    def takes_decisions(self) -> bool:
        return bool(self.exact and self._decisions.taken)

    @property
    def may_tip(self) -> bool:
        """Whether a decision can move more than a gradient."""
        return self.takes_decisions and self._decisions.can_move_values

    def nudged(self, nudge: Nudge | None, *others: Interceptor, replays: bool = True) -> Evaluation:
        replay = [Replay(self._decisions.taken)] if replays and self.takes_decisions else []
        return self._evaluate([Twins(sees_all=True), *replay, SteadyOrder(), *others, Exact(nudge)])

    def _evaluate(self, interceptors: Sequence[Interceptor]) -> Evaluation:
        snapshot, has_twins = self.snapshot, any(isinstance(each, Twins) for each in interceptors)
        device = float64_device(snapshot.device) if has_twins else snapshot.device
        with _apart(snapshot.has_grad):
            starts = {
                name: _moved(each, snapshot.device, device).detach().requires_grad_(name in snapshot.wanted)
                for name, each in snapshot.tensors.items()
            }
            given = {name: laid_out_like(each, each.clone()) for name, each in starts.items()}
            versions, router = {name: each._version for name, each in given.items()}, formulas_only()
            arguments, stream = snapshot.arguments(given), Stream(ModelParts(), interceptors, router=router)
            try:
                with stream.open():
                    with autocast(device, snapshot.autocast):
                        values = results_in(router.by_formula(snapshot.kernel, *arguments))
                    ends = values | {Part("argument", name): each for name, each in given.items()}
                    with autocast(device, None):
                        values |= self._gradients(ends, starts)
                    with unobserved():
                        written = {*snapshot.changed_in(given), *(n for n in given if given[n]._version > versions[n])}
                    values |= {Part("argument", name): each for name, each in given.items() if name in written}
                    needing = frozenset(part for part, each in ends.items() if getattr(each, "requires_grad", False))
                    return Evaluation({part: _detached(stream.values.final(x)) for part, x in values.items()}, needing)
            except Exception as error:
                if not is_theirs(error):
                    raise
                if has_twins:
                    raise Unavailable(f"the formula of {snapshot.kernel.name} raised {brief(error)}") from error
                raise NoFormula(f"The formula of {snapshot.kernel.name} raised {brief(error)}") from error
            finally:
                for twins in (each for each in interceptors if isinstance(each, Twins)):
                    twins.restore()

    def _gradients(self, ends: Mapping[Part, Any], starts: Mapping[str, Tensor]) -> dict[Part, Tensor]:
        """A hook or a bound method may lead the formula to a parameter itself, and past its copy."""
        roots = [part for part in self._upstream if getattr(ends.get(part), "requires_grad", False)]
        sources = [(name, each) for name, each in (*starts.items(), *self._leaves.items()) if each.requires_grad]
        if not roots or not sources:
            return {}
        upstream = [self._upstream[part].to(ends[part].device) for part in roots]
        tensors, found = [each for _, each in sources], dict[Part, Tensor]()
        gradients = theirs(torch.autograd.grad, [ends[part] for part in roots], tensors, upstream, allow_unused=True)
        for (name, _), gradient in zip(sources, gradients, strict=True):
            if gradient is not None:
                part = Part("gradient", name)
                found[part] = found[part] + gradient if part in found else gradient
        return found


class _NoDraws(Interceptor):
    def __init__(self, name: str) -> None:
        self._name = name

    def operator(self, call: Call, proceed: Proceed) -> Any:
        if is_draw(call):
            raise NoFormula(
                f"The formula of {self._name} draws random numbers, which are not its kernel's. Declare the kernel "
                "inside, which gets them as an argument, or switch the draws off."
            )
        return proceed(call)


def copy_of(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False), torch.no_grad():
        return laid_out_like(tensor, copy_on(tensor, tensor.device))


def has_changed(before: Tensor, now: Tensor) -> bool:
    if not has_memory(before) or not has_memory(now):
        return False
    return before.shape != now.shape or not torch.equal(bits_of(before), bits_of(now).to(before.device))


@contextlib.contextmanager
def _apart(has_grad: bool) -> Iterator[None]:
    """From the pass around it: a checkpoint would count what the formula saves, and autocast keep what it casts."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(has_grad))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        stack.enter_context(eagerly())
        stack.callback(torch.clear_autocast_cache)
        yield


def _moved(tensor: Tensor, home: torch.device, device: torch.device) -> Tensor:
    return tensor.to(device) if tensor.device == home else tensor


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value
