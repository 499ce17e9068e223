"""The inputs and modules that no output depends on, and that a case therefore does not check.

The model is given no other values, since those could break what it takes for granted: a floating-point tensor may hold
indices, and an integer one offsets.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from gm.compare.comparators.base import tensors_of
from gm.compare.outputs import Outputs
from gm.environment.flags import Flags
from gm.judge.errors import error_at_most
from gm.measure.probes.nudge import nudged_copy
from gm.run.blame import Unavailable
from gm.run.float64 import Float64
from gm.run.nudge import LAST_BIT, Nudge
from gm.run.runner import Context, Runner
from gm.run.steps.progress import FirstSteps
from gm.run.trace.prints import StepOutputs
from gm.run.trace.uses import Uses, of_weight, parameters_of
from gm.schema import Site
from gm.tensors.kinds import comparable, is_dense, is_inexact

_NAMES_SHOWN = 5
_MOVED = 0.25  # of an output's elements: last bits of the inputs move over half of those of a healthy model
_FAINT = 1e-5  # of its size: what an output would move by if the inputs doubled. float32 hardly shows that


def unused_warnings(
    float64: Float64, flags: Flags, device: torch.device, real: Outputs, uses: Uses | None
) -> list[str]:
    """`real` is the result under those flags. `uses` has followed a whole pass already."""
    runner, run = float64.runner, float64.run()
    inputs = {Site(role="input", name=path) for path, tensor in runner.inputs.tensors().items() if _varies(tensor)}
    if run.unseen or run.replaced or not (inputs or parameters_of(runner)):
        return []
    flow = uses or _followed(runner, flags, device, [FirstSteps(1)])
    if runner.is_run and flow.unused():
        flow = _followed(runner, flags, device, [])
    if flow.is_lost:
        return []
    prints = run.outputs.prints if isinstance(run.outputs, StepOutputs) else None
    updated = {of_weight(column.name) for column in prints.columns if column.kind == "update"} if prints else set()
    is_numb = (
        inputs and not flow.has_left and _is_numb(float64, functools.partial(runner.again, flags, device=device), real)
    )
    found = (flow.unused() - updated) | (inputs if is_numb else set())
    return _warnings(
        sorted(each.name for each in found & inputs), bool(inputs) and inputs <= found, _whole_modules(runner, found)
    )


def _followed(runner: Runner, flags: Flags, device: torch.device, within: Sequence[Context]) -> Uses:
    flow = Uses(runner)
    runner.again(flags, device=device, within=[*within, flow])
    return flow


def _is_numb(float64: Float64, again: Callable[..., Outputs], real: Outputs) -> bool:
    """Whether the inputs reach the outputs, but too faintly to matter. Their last bits show that, in float64."""
    run, given = float64.run(), float64.runner.inputs.tensors().values()
    can_move = all(each.dtype == torch.float32 and is_dense(each) and bool(each.mul(8).frac().any()) for each in given)
    if not can_move or float64.runner.is_run or run.decisions.taken or run.in_float32:
        return False
    try:
        if _has_mostly_moved(again(change=lambda _, tensor: nudged_copy(tensor, 0)), real):  # which is far quicker
            return False
        moved = float64.with_inputs_moved(Nudge(0))
    except Unavailable:
        return False
    for output in run.outputs:
        theirs = tensors_of(moved.by_path[output.path].fields) if output.path in moved.by_path else {}
        for field, own in tensors_of(output.fields).items():
            if own.dtype != torch.float64 or field not in theirs or theirs[field].shape != own.shape:
                return False
            if own.numel() and not error_at_most(theirs[field], own).rms <= _FAINT * LAST_BIT:
                return False
    return True


def _has_mostly_moved(moved: Outputs, real: Outputs) -> bool:
    """Whether a large share of some float32 output has other bits. A faint change tips few roundings."""
    pairs = (
        (own, tensors_of(moved.by_path[output.path].fields).get(field))
        for output in real
        if output.path in moved.by_path
        for field, own in tensors_of(output.fields).items()
    )
    alike = ((own, other) for own, other in pairs if other is not None and other.shape == own.shape)
    return any(
        own.dtype == torch.float32 and int(((own - other).abs() > 0).sum()) > _MOVED * own.numel()
        for own, other in alike
    )


def _warnings(inputs: Sequence[str], are_all: bool, modules: Sequence[str]) -> list[str]:
    found = []
    if are_all:
        found.append("The output does not depend on the input, so this case checks little. Try gm.seeded.")
    elif inputs:
        names = _listed("input", inputs)
        found.append(f"The output does not depend on {names}. Check that the model is given what it expects.")
    if modules:
        remedy = "Return what is computed there, or use gm.seeded if weights of zero cut it off."
        names = f"the parameters of {_listed('module', modules)}"
        found.append(f"The output does not depend on {names}, so a fault there would pass. {remedy}")
    return found


def _listed(kind: str, names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
    return f"the {kind}{'s' * (len(names) > 1)} {', '.join(names[:_NAMES_SHOWN])}{more}"


def _whole_modules(runner: Runner, unused: Collection[Site]) -> list[str]:
    """The outermost modules that have parameters, and none that is used."""
    idle, found = (
        {id(each) for name, each in parameters_of(runner).items() if of_weight(name) in unused},
        dict[str, None](),
    )
    for name, module in runner.parts.modules().items() if idle else ():
        own = set(map(id, module.parameters()))
        if own and own <= idle and not any(outer in found for outer in _outer_names(name)):
            found[name] = None
    return [runner.parts.label(name) or name for name in found]


def _outer_names(name: str) -> list[str]:
    return ["", *(name[:at] for at, letter in enumerate(name) if letter == ".")]


def _varies(tensor: Tensor) -> bool:
    """A mask of ones may well be left out by the model."""
    values = comparable(tensor.detach()).reshape(-1) if is_dense(tensor) else None
    return (
        values is not None and (is_inexact(values) or bool((values != values[:1]).any())) and bool(values.ne(0).any())
    )
