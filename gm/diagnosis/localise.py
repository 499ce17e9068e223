"""The first module that diverges from a stored trace.

A module that gives only integers, masks or objects is not followed, so the next one is named. If no module differs, the
place is the worst output.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from msgspec.structs import replace
from torch import Tensor

from gm.compare.kernel import clipped
from gm.diagnosis.investigation import Investigation, ModuleCall
from gm.limits import FINE
from gm.result import Experiment, Layer
from gm.run.blame import Unavailable
from gm.run.runner import Pass
from gm.run.trace.calls import Trace, distance, module_of
from gm.run.trace.drift import LEAST_NORM_NOISE, drifts, moved_and_limit
from gm.schema import Golden

# A fault is largest against the noise where it starts, but may be under the limit there. One that raises the drift
# this many times over all before it, and to this share of the limit, is taken for the start.
_JUMP, _NEAR = 4, 0.2


@dataclass(frozen=True)
class Divergence:
    module: str | None = None  # the one to blame
    layers: list[Layer] = field(default_factory=list)  # every module call's drift
    call: ModuleCall | None = None  # at which that starts, in a forward pass
    is_backward: bool = False


def locate(investigation: Investigation, golden: Golden | None, run: Pass) -> str | None:
    """Trace one pass against a golden's trace, and keep its drift by layer in the investigation."""
    return locate_in(investigation, golden, functools.partial(Trace.take, investigation.runner.parts, run))


def locate_in(investigation: Investigation, golden: Golden | None, take: Callable[..., Trace]) -> str | None:
    """The same with the trace that `take(backward=...)` gives."""
    stored, parts = Trace.stored_in(golden) if golden else None, investigation.runner.parts
    if golden is None or stored is None:
        return None
    try:
        now = take(backward=any(event.is_backward for event in stored.events))
    except Unavailable as error:
        investigation.note(Experiment("trace", "unavailable", str(error)))
        return None
    found = first_divergence(now, stored, rounds_itself=golden.record.rounds_itself)
    module, investigation.layers, investigation.call = parts.label(found.module), found.layers, found.call
    investigation.is_traced_wholly = not (now.is_cut or stored.is_cut)
    is_all_scripted = isinstance(parts.roots.get(""), torch.jit.ScriptModule) and module == parts.label("")
    return None if is_all_scripted else module


def locate_at_fp32(investigation: Investigation, device: torch.device, golden: Golden | None) -> str | None:
    return locate(investigation, golden, lambda within: investigation.runner.again(device=device, within=within))


def first_module(investigation: Investigation, module: str | None) -> str:
    """A sentence on what the trace showed. It says that no module differs only if it could look at them all."""
    modules = investigation.runner.parts.modules()
    scripted = [name for name, each in modules.items() if isinstance(each, torch.jit.ScriptModule)]
    call = investigation.call
    if module is not None:
        kind = f" ({type(modules[module]).__name__})" if module in modules else ""
        inside = " It is TorchScript, which gm cannot look into." * (module in scripted)
        when = ""
        if call and call.count > 1:
            when = f", in its call {call.number}" if call.module == module and not call.is_before else f", {call}"
        return f"The first module that differs is {module}{kind}{when}.{inside}"
    if call and call.is_before:
        return f"The difference starts {call}, in code that no module holds."
    if scripted:
        return "gm cannot look into TorchScript, so it cannot name the module."
    if not modules:
        return "gm found no module to look into."
    if not investigation.layers:
        return "gm has no trace of the modules to compare, so it cannot name one."
    if not investigation.is_traced_wholly:
        return "The trace leaves out the later calls of each module, and the difference starts in one of those."
    return "No module's output differs, of those that are floating-point."


def first_divergence(now: Trace, stored: Trace, *, rounds_itself: bool) -> Divergence:
    """Where a trace starts to differ from another.

    A module whose output differs although its input does not is to blame itself. If its input differs already, the
    blame goes to the code that made that input: a module that is new, or else the one that called it.
    """
    pairs = drifts(now, stored, rounds_itself=rounds_itself)
    ratios = {at: each.ratio for at, each in pairs.items()}
    exits = {at: module_of(event) for at in pairs if (event := now.events[at]).is_exit and not event.is_backward}
    layers = [
        Layer(_label(now, name), now.modules[name], clipped(pairs[at].share), clipped(ratios[at]))
        for at, name in exits.items()
    ]
    healed = _within_calls_that_agree(now, ratios) if now.events != stored.events else set()
    start = first_site({at: ratio for at, ratio in ratios.items() if at not in healed})
    if start is None:
        return Divergence(layers=layers)
    blamed = _blamed(now, start, lambda at: at in pairs or _is_vouched_for(now, at, stored, rounds_itself))
    return Divergence(blamed, layers, _call_at(now, start), now.events[start].is_backward)


def _within_calls_that_agree(trace: Trace, ratios: dict[int, float]) -> set[int]:
    """A tensor is vouched for if what is computed from it is. If it differs, it is another than it was taken for."""
    found, entered = set[int](), dict[tuple[str, bool], int]()
    for at, event in enumerate(trace.events):
        if not event.is_exit:
            entered[module_of(event), event.is_backward] = at
        elif ratios.get(at, 1.0) <= _NEAR and (module_of(event), event.is_backward) in entered:
            found.update(range(entered[module_of(event), event.is_backward] + 1, at))
    return found


def _is_vouched_for(now: Trace, at: int, stored: Trace, rounds_itself: bool) -> bool:
    """Whether a tensor is any of the stored ones, or joins what several stored calls have made of its call's input."""
    size = stored.prints[:, 0].double()

    def places_of(row: Tensor) -> Tensor:
        moved = distance(row.expand_as(stored.prints), stored.prints)
        moved, limit = moved_and_limit(moved, stored.noise, size, rounds_itself)
        return ((moved <= limit) & (limit < size)).nonzero()[:, 0]

    if len(places_of(now.prints[at])):
        return True
    events, inputs = stored.events, places_of(now.prints[at - 1]).tolist() if at and now.events[at].is_exit else []
    outputs = [
        i + 1 for i in inputs if not events[i].is_exit and events[i + 1 : i + 2] == [replace(events[i], role="output")]
    ]
    return len(outputs) > 1 and math.isclose(
        size[outputs].norm(), now.prints[at, 0], rel_tol=FINE.margin * LEAST_NORM_NOISE
    )


def _call_at(trace: Trace, start: int) -> ModuleCall | None:
    event = trace.events[start]
    if event.is_backward:
        return None
    calls = [at for at, each in enumerate(trace.events) if each == event]
    return ModuleCall(_label(trace, module_of(event)), calls.index(start) + 1, len(calls), not event.is_exit)


def first_site(ratios: dict[int, float]) -> int | None:
    """Where a fault starts, from each site's error as a multiple of its limit, in the order of the pass."""
    highest, jump = 0.0, None
    for at, ratio in ratios.items():
        if ratio > max(_NEAR, _JUMP * highest) and jump is None:
            jump = at
        if ratio > 1:
            return jump if jump is not None and ratio < _JUMP * highest else at
        highest = max(highest, ratio)
    return jump


def _blamed(trace: Trace, start: int, is_known: Callable[[int], bool]) -> str | None:
    if (event := trace.events[start]).is_backward:
        return module_of(event) if event.is_exit else _caller(trace, module_of(event))
    first_new = start
    while first_new and not is_known(first_new - 1):
        first_new -= 1
    stack: list[int] = []
    for at, event in enumerate(trace.events[:start]):
        if not event.is_exit:
            stack.append(at)
        elif stack:
            entered = stack.pop()
            if at >= first_new and not torch.equal(trace.prints[entered], trace.prints[at]):
                return module_of(event)
    return trace.events[stack[-1]].module if stack else None


def _caller(trace: Trace, module: str) -> str | None:
    """The module whose code took this one's output, and so passes its gradient back."""
    stack: list[str] = []
    for event in trace.events:
        if module_of(event) == module:
            break
        if not event.is_exit:
            stack.append(module_of(event))
        elif stack:
            stack.pop()
    return stack[-1] if stack else None


def _label(trace: Trace, name: str) -> str:
    return name or trace.modules[name]
