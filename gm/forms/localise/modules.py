"""The first module in which a form differs, and each module's share of a lossy form's error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from gm.compare.kernel import clipped
from gm.diagnosis.localise import first_site
from gm.forms.budget import squared_error
from gm.forms.engine import Engine
from gm.forms.execute import Execute
from gm.forms.localise.forcing import Injection, Tap, TapForcing
from gm.forms.localise.taps import Untappable
from gm.forms.source import Conditions
from gm.limits import TAPPED
from gm.result import Diagnosis, Layer
from gm.run.runner import Runner
from gm.run.steps.progress import FirstSteps

_LOSSLESS = TAPPED.floor() / 8  # healthy modules reach this
_MOST_SHARES = 200  # each costs an eager pass; a 32-layer transformer has 225 linear layers


@dataclass(frozen=True)
class Located:
    where: str | None
    words: str
    layers: tuple[Layer, ...] = ()
    ranks: tuple[int, ...] = ()
    module: str | None = None
    by_value: Diagnosis | None = None  # with the source lines, and the place in the eager model


def locate(engine: Engine, execute: Execute, conditions: Conditions, eager: Runner, unit: float | None) -> Located:
    """`eager` has the same conditions. `unit` is the size of its rounding, if that is coarser than float32's."""
    if not eager.parts.modules():
        return Located(None, "gm found no module to look into.")
    limit, reasons = TAPPED.floor(unit or 0), []
    for tapping in engine.tappings:
        try:
            forcing = TapForcing([product.taps for product in execute(replace(conditions, tapping=tapping))], limit)
            eager.again(conditions.flags, within=[FirstSteps(1), forcing])
        except Exception as error:  # the form cannot be tapped in this way, which is no fault of its own
            reasons.append(str(error) if isinstance(error, Untappable) else "it does not run with them exposed")
            continue
        if forcing.taps and engine.form.budget:
            return _by_shares(forcing.taps, conditions, eager, engine.form.budget)
        if forcing.taps:
            return _first(forcing.taps, eager, limit)
        reasons.append("none of its tensors has the shape of the eager one")
    why = "; ".join(dict.fromkeys(reasons))
    return Located(None, f"gm cannot name the module, as it cannot get the modules' outputs out of this form: {why}.")


def _first(taps: Sequence[Tap], eager: Runner, limit: float) -> Located:
    errors = {owner: max(tap.assembly.error for tap in own) for owner, own in _by_owner(taps).items()}
    layers = tuple(_layer(eager, owner, error, error / limit) for owner, error in errors.items())
    start = first_site({at: tap.assembly.error / limit for at, tap in enumerate(taps)})
    if blamed := _before_a_collective(taps, start, limit):
        return _blamed(blamed, eager, layers)
    return Located(
        None,
        "No module's own result differs once the modules' outputs are exposed. So the fault lies in code around the "
        "model, in an integer result, or in a fusion of modules, which exposing them prevents.",
        layers,
    )


def _before_a_collective(taps: Sequence[Tap], start: int | None, limit: float) -> Tap | None:
    """The tap at `start`, unless a row of taps before it holds parts that no collective has made whole."""
    first = None if start is None else taps[start]
    is_over = first is not None and first.assembly.error > limit
    unsettled: Tap | None = None
    for tap in taps[: start if is_over else None]:
        if tap.assembly.layout != "whole":
            unsettled = unsettled if unsettled and unsettled.assembly.layout == tap.assembly.layout else tap
        elif tap.assembly.is_replicated:
            unsettled = None
    if first and is_over and unsettled and unsettled.assembly.layout == "partial" and first.assembly.is_replicated:
        return first
    return unsettled or first


def _blamed(tap: Tap, eager: Runner, layers: tuple[Layer, ...]) -> Located:
    found, entered = tap.assembly, tap.site.module
    what = f"what it passes to {entered}" if entered and not tap.site.is_exit else "its output"
    what = "its input" if not entered and not tap.site.is_exit else what
    how = {
        "whole": f"{what} is off by up to {found.error:.2g} of its size",
        "partial": f"each rank holds a part of the sum in {what}, and no all-reduce follows",
        "reordered": f"the ranks' shards of {what} hold the right values in another order",
    }[found.layout]
    name, words = _label(eager, tap.owner), f"The first module that differs is {_title(eager, tap.owner)}: {how}."
    return Located(name, words, layers, found.ranks, name)


def _by_shares(taps: Sequence[Tap], conditions: Conditions, eager: Runner, budget: float) -> Located:
    """A module's share is the squared error of the output with its error alone, over the sum of those."""
    groups = _by_owner(taps)
    errors = {owner: max(tap.assembly.error for tap in own) for owner, own in groups.items()}
    lossy = sorted((owner for owner in groups if errors[owner] > _LOSSLESS), key=lambda o: -errors[o])
    exact = eager.again(conditions.flags, within=[FirstSteps(1), Injection([])])
    squares = {
        owner: squared_error(eager.again(conditions.flags, within=[FirstSteps(1), Injection(groups[owner])]), exact)
        for owner in lossy[:_MOST_SHARES]
    }
    if not (total := sum(squares.values())):
        return Located(None, "No module's own result differs, so the error comes from code around the model.")
    layers = tuple(
        _layer(eager, owner, errors[owner], squares[owner] ** 0.5 / budget, squares[owner] / total)
        for owner in groups
        if owner in squares
    )
    worst = max(squares, key=squares.__getitem__)
    words = f"{_title(eager, worst)} has the largest share of the error, {squares[worst] / total:.0%}."
    return Located(_label(eager, worst), words, layers, module=_label(eager, worst))


def _by_owner(taps: Sequence[Tap]) -> dict[str, list[Tap]]:
    """In the order in which the modules finish."""
    groups: dict[str, list[Tap]] = {tap.owner: [] for tap in taps if tap.site.is_exit}
    for tap in taps:
        groups.setdefault(tap.owner, []).append(tap)
    return groups


def _layer(eager: Runner, name: str, error: float, ratio: float, share: float | None = None) -> Layer:
    return Layer(_label(eager, name), _kind(eager, name), clipped(error), clipped(ratio), share)


def _title(eager: Runner, name: str) -> str:
    return f"{name} ({_kind(eager, name)})" if name else _label(eager, name)


def _label(eager: Runner, name: str) -> str:
    return name or _kind(eager, name)


def _kind(eager: Runner, name: str) -> str:
    module: torch.nn.Module | None = eager.parts.modules().get(name)
    return "the callable" if module is None else type(module).__name__
