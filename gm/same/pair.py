"""The two sides, with every result of theirs in the paths and the layout of `actual`."""

from __future__ import annotations

import dataclasses
import functools

import torch

from gm.compare.comparators.base import tensors_of
from gm.compare.outputs import Output, Outputs
from gm.judge.errors import FEW
from gm.measure.step_limits import NUDGE_SCALE
from gm.measure.trials import Trial
from gm.run.nudge import Nudge
from gm.same.gradients import Pairing
from gm.same.side import Side
from gm.tensors.kinds import is_inexact

_NUDGES = {False: 2, True: 4}  # by whether an output has few elements, whose noise is luck


class Pair:
    def __init__(self, actual: Side, expected: Side) -> None:
        self.actual, self.expected = actual, expected

    @functools.cached_property
    def pairing(self) -> Pairing:
        return Pairing(self.actual.exact, self.expected.exact)

    def together(self, actual: Outputs, expected: Outputs) -> tuple[Outputs, Outputs]:
        is_plain = actual is self.actual.exact and expected is self.expected.exact
        pairing = Pairing(actual, expected) if self.pairing.is_by_value and not is_plain else self.pairing
        return self.laid_out(self.actual, actual, pairing), self.laid_out(self.expected, expected, pairing)

    def laid_out(self, side: Side, outputs: Outputs, pairing: Pairing | None = None) -> Outputs:
        """An input without a gradient has one of zero, if the other side gives it one."""
        is_actual, pairing = side.name == self.actual.name, pairing or self.pairing
        found = pairing.own(outputs) if is_actual else pairing.theirs(outputs)
        other = (self.expected if is_actual else self.actual).real
        inputs = (each for each in other if each.site.role == "gradient" and each.weight is None)
        absent = {each.path: _zero(each) for each in inputs if each.path not in found.by_path}
        return Outputs(found.layout, found.by_path | absent)

    @functools.cached_property
    def probed(self) -> Side | None:
        """The side that shows how the result follows from the last bits of weights and inputs. float64 has none."""
        seen = [side for side in (self.expected, self.actual) if side.sight != "none"]
        return min(seen, key=lambda side: (side.sight != "whole", _is_in_float64(side)), default=None)

    @functools.cached_property
    def nudges(self) -> list[Trial]:
        """Of `probed`."""
        if (side := self.probed) is None:
            return []
        tensors = (each for output in side.exact for each in tensors_of(output.fields).values())
        count = _NUDGES[any(is_inexact(each) and each.numel() < FEW for each in tensors)]
        moved = (self.laid_out(side, side.nudged(Nudge(sample))) for sample in range(count))
        return [Trial("nudge", False, outputs, scale=NUDGE_SCALE) for outputs in moved]


def _zero(output: Output) -> Output:
    return dataclasses.replace(
        output, fields={name: torch.zeros_like(t) for name, t in tensors_of(output.fields).items()}
    )


def _is_in_float64(side: Side) -> bool:
    return any(each.dtype == torch.float64 for each in side.runner.parts.state().values())
