"""Which lanes a command means, and what each of them is then asked to be."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from gm.config import Lane
from gm.errors import UsageError
from gm.lanes.suggest import lane_to_paste
from gm.names import suggestion
from gm.requirement import Selector
from gm.workflows.request import Placement


@dataclass(frozen=True)
class Target:
    name: str | None  # None for the caller's own environment
    lane: Lane
    selector: Selector
    device: str | None


def named_lanes(lanes: Mapping[str, Lane], placement: Placement, device: str | None) -> list[Target]:
    """Those of `--lane` or `--all-lanes`. A selector narrows the second, and must not contradict the first."""
    if not lanes:
        raise UsageError(f"This project has no lanes. {lane_to_paste(placement.selector)}")
    if not placement.lanes:
        if found := fitting_lanes(lanes, placement.selector, device):
            return found
        asked = ", ".join(filter(None, [str(placement.selector), device and f"the device {device}"]))
        raise UsageError(f"No lane claims {asked}. {describe_lanes(lanes)}{lane_to_paste(placement.selector)}")
    targets = []
    for name in dict.fromkeys(placement.lanes):
        if name not in lanes:
            hint = " For every lane, give --all-lanes." if name == "all" else suggestion(name, lanes)
            raise UsageError(f"There is no lane {name!r}.{hint} {describe_lanes(lanes)}".strip())
        target = _target(name, lanes[name], placement.selector, device)
        if target is None:
            raise UsageError(f"The lane {name} claims {_claim(lanes[name])}, and you asked for something else.")
        targets.append(target)
    return targets


def fitting_lanes(lanes: Mapping[str, Lane], asked: Selector, device: str | None) -> list[Target]:
    """The lanes that claim all that is asked. Failing that, those that claim a part of it: their probe decides."""
    possible = [target for name, lane in lanes.items() if (target := _target(name, lane, asked, device))]
    fields = [field for field, value in msgspec.structs.asdict(asked).items() if value]
    for enough in (all, any):
        if found := [t for t in possible if enough(getattr(t.lane.selector, field) for field in fields)]:
            return found
    return []


def describe_lanes(lanes: Mapping[str, Lane]) -> str:
    listed = "; ".join(f"{name} ({_claim(lane)})" for name, lane in lanes.items())
    return f"The lanes are: {listed}. " if lanes else ""


def _target(name: str, lane: Lane, asked: Selector, device: str | None) -> Target | None:
    selector = lane.selector.narrowed(asked)
    kinds = {kind.replace("rocm", "cuda") for kind in (lane.backend, (device or "").lower().partition(":")[0]) if kind}
    if selector is None or len(kinds | ({"cuda"} if selector.needs_gpu else set())) > 1:
        return None
    named = device if device and ":" in device else lane.device or device
    return Target(name, lane, selector, named or ("cuda" if selector.needs_gpu else None))


def _claim(lane: Lane) -> str:
    return ", ".join(filter(None, [str(lane.selector), lane.device])) or "nothing claimed"
