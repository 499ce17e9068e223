"""Compiled code behind a discrete result, whose labels or tokens stay as they are under a small fault."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gm.environment.flags import STRICT
from gm.judge.errors import error_of, fetched, is_judged
from gm.judge.faults import Fault
from gm.judge.passes import Passes
from gm.judge.tape import judged_in
from gm.limits import COMPILED_COPY
from gm.result import UNBOUNDED
from gm.run.nudge import LAST_BIT, Perturbation
from gm.schema import SUFFIXES, Site
from gm.tensors.kinds import has_memory, widened_to
from gm.tensors.tree import tensors_in


def behind_the_result(passes: Passes) -> tuple[Fault | None, float]:
    """Judges what a float32 copy's outermost and compiled modules return, and gives the smallest change that fails."""
    widen, nudge = functools.partial(widened_to, torch.float32), Perturbation(0, 2 * LAST_BIT).change()
    compiled, eager = _returned(passes, widen, compiled=True), _returned(passes, widen)
    moved, limits = _returned(passes, lambda tensor: nudge(widen(tensor))), []
    for name, calls in compiled.items():
        for own, trusted, other in zip(calls, eager[name], moved[name], strict=False):
            if not own.is_given_as(trusted) or not other.is_given_as(trusted):  # a tie has set them apart
                break
            error, noise = fetched([error_of(each.result, trusted.result) for each in (own, other)])
            limits.append(limit := COMPILED_COPY.limit(noise))
            if error.over(limit) > 1:
                return Fault("compiled", Site(module=name), error, limit, SUFFIXES["scores"]), limit.rms
    return None, max((limit.rms for limit in limits), default=UNBOUNDED)


class _Return(NamedTuple):
    given: list[Tensor]
    result: Tensor

    def is_given_as(self, other: _Return) -> bool:
        own, theirs = ([(each.shape, each.dtype) for each in (*call.given, call.result)] for call in (self, other))
        return own == theirs and all(map(_is_near, self.given, other.given))


def _is_near(first: Tensor, second: Tensor) -> bool:
    if not is_judged(first):
        return torch.equal(first, second)
    return fetched([error_of(first, second)])[0].over(COMPILED_COPY.floor()) <= 1


def _returned(
    passes: Passes, change: Callable[[Tensor], Tensor], *, compiled: bool = False
) -> dict[str, list[_Return]]:
    """By module. Of a run only the first call, as the others drift."""
    found: dict[str, list[_Return]] = defaultdict(list)

    def keep(name: str, _: object, args: object, kwargs: object, output: object) -> None:
        is_traced = torch._dynamo.is_compiling()  # a hook inside a graph would change the graph
        if not is_traced and not (passes.runner.is_run and found[name]):
            given = [each.detach().clone() for each in tensors_in((args, kwargs), 2) if has_memory(each)]
            found[name] += [_Return(given, each.detach().clone()) for each in judged_in(output)[:1]]

    passes.changed(STRICT, change, [_hooked(passes.runner.parts.roots, keep)], compiled=compiled)
    return found


@contextlib.contextmanager
def _hooked(roots: dict[str, nn.Module], hook: Callable[..., None]) -> Iterator[None]:
    """Compiled code does not run inside a stream. A module that is compiled by itself has a `forward` of its own."""
    with contextlib.ExitStack() as stack:
        for prefix, root in roots.items():
            for name, module in root.named_modules(prefix=prefix):
                if module is root or "forward" in vars(module):
                    stack.callback(module.register_forward_hook(functools.partial(hook, name), with_kwargs=True).remove)
        yield
