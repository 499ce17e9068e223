"""The first module that diverges from a stored trace."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gm.compare.bounds import COARSE_FACTOR, FINE_FACTOR
from gm.compare.kernel import clipped
from gm.deep.passes import Pass
from gm.diagnosis.investigation import Investigation, ModuleCall
from gm.result import Experiment, Layer
from gm.run.blame import Unavailable
from gm.run.trace import Trace, distance
from gm.schema import Golden

_LEAST_NOISE = 2**-25  # of a tensor's norm: rounding each element once to float32
_REORDERED = 1e-3  # of a tensor's norm: a hundred times the float32 noise of the deepest models
_LEAST_NORM_NOISE = 1e-6  # two probes can agree on a norm by luck, so it gets the noise typical of a deep model
# A fault is largest against the noise where it starts, but may be under the limit there. One that raises the drift
# this many times over all before it, and to this share of the limit, is taken for the start.
_JUMP, _NEAR = 4, 0.2


def locate(investigation: Investigation, golden: Golden | None, run: Pass) -> str | None:
    """Trace one pass against a golden's trace, and keep its drift by layer in the investigation."""
    return locate_in(investigation, golden, functools.partial(Trace.take, investigation.runner.parts, run))


def locate_in(investigation: Investigation, golden: Golden | None, take: Callable[..., Trace]) -> str | None:
    """The same with the trace that `take(backward=...)` gives."""
    stored, parts = Trace.stored_in(golden) if golden else None, investigation.runner.parts
    if golden is None or stored is None:
        return None
    try:
        now = take(backward=any(event.backward for event in stored.events))
    except Unavailable as error:
        investigation.note(Experiment("trace", "unavailable", str(error)))
        return None
    module, investigation.layers, investigation.call = first_divergence(
        now, stored, rounds_itself=golden.record.rounds_itself
    )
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
        return "The trace holds only the first module calls, and the difference starts after those."
    return "No module's output differs, of those that are dense and floating-point."


def first_divergence(
    now: Trace, stored: Trace, *, rounds_itself: bool
) -> tuple[str | None, list[Layer], ModuleCall | None]:
    """The module to blame, every module call's drift, and the call at which that starts.

    A module whose output differs although its input does not is to blame itself. If its input differs already, the
    blame goes to the code that made that input: a module that is new, or else the one that called it.
    """
    pairs = dict(_aligned(now, stored))
    if not pairs:
        return None, [], None
    mine, theirs = torch.tensor(list(pairs), device="cpu"), torch.tensor(list(pairs.values()), device="cpu")
    size = stored.prints[theirs, 0].double()
    moved, limit = _moved_and_limit(
        distance(now.prints[mine], stored.prints[theirs]), stored.noise[theirs], size, rounds_itself
    )
    if now.counts is not None and stored.counts is not None:  # as when one attention kernel also returns its weights
        moved = moved.masked_fill(now.counts[mine] != stored.counts[theirs], 0)
    ratios = dict(zip(pairs, torch.where(moved == 0, 0.0, moved / limit).tolist(), strict=True))
    drifts = torch.where(moved == 0, 0.0, moved / size).tolist()
    layers = [
        Layer(
            _label(now, now.events[at].module), now.modules[now.events[at].module], clipped(drift), clipped(ratios[at])
        )
        for at, drift in zip(pairs, drifts, strict=True)
        if now.events[at].leaving and not now.events[at].backward
    ]
    start = _start(ratios)
    blamed = None if start is None else _blamed(now, start, set(pairs))
    return None if blamed is None else _label(now, blamed), layers, None if start is None else _call_at(now, start)


def _call_at(trace: Trace, start: int) -> ModuleCall | None:
    event = trace.events[start]
    if event.backward:
        return None
    calls = [at for at, each in enumerate(trace.events) if each == event]
    return ModuleCall(_label(trace, event.module), calls.index(start) + 1, len(calls), not event.leaving)


def _moved_and_limit(moved: Tensor, noise: Tensor, size: Tensor, rounds_itself: bool) -> tuple[Tensor, Tensor]:
    """Where mere noise reorders rows, as after a detector's sort, only the norm says anything."""
    factor = 2 * COARSE_FACTOR if rounds_itself else FINE_FACTOR
    reordered = (noise[:, 0] > _REORDERED * size) & (not rounds_itself)
    least = torch.where(reordered, _LEAST_NORM_NOISE, _LEAST_NOISE) * size
    column = reordered.long()[:, None]
    return moved.gather(1, column)[:, 0], factor * torch.maximum(noise.gather(1, column)[:, 0].double(), least)


def _start(ratios: dict[int, float]) -> int | None:
    highest, jump = 0.0, None
    for at, ratio in ratios.items():
        if ratio > max(_NEAR, _JUMP * highest) and jump is None:
            jump = at
        if ratio > 1:
            return jump if jump is not None and ratio < _JUMP * highest else at
        highest = max(highest, ratio)
    return jump


def _blamed(trace: Trace, start: int, known: set[int]) -> str | None:
    if (event := trace.events[start]).backward:
        return event.module if event.leaving else _caller(trace, event.module)
    first_new = start
    while first_new and first_new - 1 not in known:
        first_new -= 1
    stack: list[int] = []
    for at, event in enumerate(trace.events[:start]):
        if not event.leaving:
            stack.append(at)
        elif stack:
            entered = stack.pop()
            if entered >= first_new and not torch.equal(trace.prints[entered], trace.prints[at]):
                return event.module
    return trace.events[stack[-1]].module if stack else None


def _caller(trace: Trace, module: str) -> str | None:
    """The module whose code took this one's output, and so passes its gradient back."""
    stack: list[str] = []
    for event in trace.events:
        if event.module == module:
            break
        if not event.leaving:
            stack.append(event.module)
        elif stack:
            stack.pop()
    return stack[-1] if stack else None


def _aligned(now: Trace, stored: Trace) -> Iterator[tuple[int, int]]:
    """Events that stand for the same call: by module name, or, if modules were renamed, by class and order."""
    by_name = [[(event.module, event.leaving, event.backward) for event in trace.events] for trace in (now, stored)]
    by_class = [
        [(trace.modules[event.module], event.leaving, event.backward) for event in trace.events]
        for trace in (now, stored)
    ]
    by_both = [list(zip(names, classes, strict=True)) for names, classes in zip(by_name, by_class, strict=True)]
    if sorted(by_both[0]) == sorted(by_both[1]):  # the same calls, perhaps in another order
        orders = (sorted(range(len(calls)), key=calls.__getitem__) for calls in by_both)
        yield from sorted(zip(*orders, strict=True))
        return
    if by_name[0] == by_name[1] or by_class[0] == by_class[1]:
        yield from enumerate(range(len(now.events)))
        return
    options = [
        difflib.SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks() for a, b in (by_both, by_class)
    ]  # type: ignore[arg-type]
    for block in max(options, key=lambda blocks: sum(found.size for found in blocks)):
        yield from ((block.a + step, block.b + step) for step in range(block.size))


def _label(trace: Trace, name: str) -> str:
    return name or trace.modules[name]
