"""What the kernel check has found in one pass, and what follows from that beside a golden."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from gm.judge.faults import KernelFault
from gm.judge.kernels.readings import Reading
from gm.schema import RelativeError, Site

Biases = Mapping[str, Mapping[str, float]]  # by kernel and part


@dataclass
class Findings:
    fault: KernelFault | None = None  # the first that no golden may hold
    obstacle: str | None = None  # why some call was not judged
    are_regions: bool = False
    may_tip: bool = False  # some formula takes a decision
    readings: list[tuple[str, Site, int, Reading]] = field(default_factory=list)  # with the kernel, and which call

    def biases(self) -> dict[str, dict[str, float]]:
        """For a golden. Most parts have none."""
        found: dict[str, dict[str, float]] = {}
        for name, _, _, reading in self.readings:
            own = found.setdefault(name, {})
            own[_key(reading)] = max(own.get(_key(reading), 0.0), float(f"{reading.bias:.1g}"))
        return found

    def first_fault(self, recorded: Biases) -> KernelFault | None:
        for name, site, number, reading in () if self.fault else self.readings:
            gain, limit = reading.gain.size, reading.gain_limit(recorded.get(name, {}).get(_key(reading)))
            if gain > limit:
                sizes = RelativeError(gain, gain), RelativeError(limit, limit)
                return KernelFault("shift", name, site, reading.part, *sizes, number, is_region=self.are_regions)
        return self.fault

    def sees(self, recorded: Biases) -> dict[str, float]:
        """By kernel, the smallest gain that fails, in whichever of its results and gradients hides one best."""
        least: dict[tuple[str, str], float] = {}
        for name, _, _, reading in self.readings:
            own = reading.sees(recorded.get(name, {}).get(_key(reading)))
            least[name, _key(reading)] = min(own, least.get((name, _key(reading)), own))
        ranked = sorted(least.items(), key=lambda item: item[1])
        return {name: each for (name, _), each in ranked if each < 1}  # some gradients are zero but for rounding


def _key(reading: Reading) -> str:
    return " ".join(reading.part).rstrip()
