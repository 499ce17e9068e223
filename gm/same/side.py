"""One of the two computations, and its passes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from gm.compare.comparators.base import tensors_of
from gm.compare.outputs import Outputs
from gm.environment.flags import AUTOCAST_DTYPES, Flags
from gm.limits import FLOAT32_UNIT, TF32_UNIT
from gm.run.blame import Unavailable
from gm.run.decisions import Decisions, Replay
from gm.run.float64 import Float64
from gm.run.inputs import Inputs
from gm.run.nudge import Nudge
from gm.run.operators import Call
from gm.run.runner import Context
from gm.run.stream import Interceptor, Proceed
from gm.same.runner import SideRunner
from gm.same.variations import Variation
from gm.tensors.kinds import SIXTEEN_BITS, has_memory, is_inexact, is_narrow, unit_of
from gm.tensors.tree import flatten, leaves_as_given

# How much of a side runs in float64. part: all but some kernels. none: not its result, as in another library.
Sight = Literal["whole", "part", "none"]


class Side:
    """Made by `started`, which has run it once."""

    def __init__(self, name: str, runner: SideRunner, flags: Flags, real: Outputs | None = None) -> None:
        self.name, self.runner, self.flags = name, runner, flags
        self.real = real or runner.again(flags, compiled=True)
        self.float64 = Float64(runner, runner.device, flags.autocast)
        self.float64.scored = ()
        self._leaks = _Leaks()
        self.float64.guests.append(self._leaks)

    def varied(self, variation: Variation, inputs: Inputs) -> Side:
        """`inputs` are the variation's. It raises `Unavailable` if the side refuses it."""
        if variation.fills and self.sight == "whole" and not self._leaks.has_blanks:  # watching a pass slows it
            variation = dataclasses.replace(variation, fills=False)
        return Side(self.name, self.runner.varied(variation, inputs), self.flags)

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why it does not run in float64."""
        try:
            self.float64.run()
        except Unavailable as error:
            return str(error)
        return None

    @functools.cached_property
    def sight(self) -> Sight:
        if self.obstacle or self._leaks.is_result:
            return "none"
        run = self.float64.run()
        return "part" if run.unseen or run.in_float32 or run.replaced or self._leaks.has_any else "whole"

    @property
    def exact(self) -> Outputs:
        """Its result with as few roundings as can be had."""
        return self.real if self.sight == "none" else self.float64.run().outputs

    @functools.cached_property
    def unit(self) -> float:
        """Of the coarsest rounding that its dtypes and flags announce."""
        tensors = [each for output in self.real for each in tensors_of(output.fields).values()]
        dtypes: list[torch.dtype | None] = [each.dtype for each in tensors if each.dtype in SIXTEEN_BITS]
        if self.obstacle or self.sight != "none":
            weights = self.runner.parts.short_precision()
            dtypes += [each.dtype for each in self.runner.inputs.tensors().values() if each.dtype in SIXTEEN_BITS]
            dtypes += [self.flags.autocast, AUTOCAST_DTYPES[weights] if weights else None]
        of_products = {"high": TF32_UNIT, "medium": unit_of(torch.bfloat16)}.get(self.flags.matmul, FLOAT32_UNIT)
        return max([of_products, *map(unit_of, filter(None, dtypes))])

    def nudged(self, nudge: Nudge, within: Sequence[Context] = ()) -> Outputs:
        """In float64 from other last bits, with the same decisions."""
        return self.float64.again([*within, Replay(self.float64.run().decisions.taken)], nudge)

    def after_its_ties(self) -> Outputs | None:
        """`exact` with the decisions of the real pass, if rounding has tipped one."""
        if self.sight == "none" or not self.float64.run().decisions.taken:
            return None
        with contextlib.suppress(Unavailable):
            self.runner.again(self.flags, within=[decisions := Decisions()])
            outputs, tipped = self.float64.replaying(decisions.taken)
            return outputs if tipped else None
        return None


class _Leaks(Interceptor):
    """Notes the values that leave torch, and so lose their twins, and memory that is left blank."""

    is_outermost = True

    def __init__(self) -> None:
        self.has_any = self.is_result = self.has_blanks = False

    def operator(self, call: Call, proceed: Proceed) -> Any:
        self.has_blanks |= "empty" in call.operator.name
        return proceed(call)

    def escape(self, tensor: Tensor, module: str | None, *, is_copy: bool) -> Tensor:
        self.has_any |= is_inexact(tensor) and not is_copy
        return tensor

    def result(self, value: Any) -> None:
        tree, given = flatten(value), leaves_as_given(value)
        floats = [each for path, each in given.items() if is_inexact(tree.leaves[path])]
        lost = [self._is_lost(each) for each in floats if not isinstance(each, (float, complex))]
        self.has_any, self.is_result = self.has_any or any(lost), bool(lost) and all(lost)

    def _is_lost(self, leaf: object) -> bool:
        if not isinstance(leaf, Tensor):
            return True
        return is_narrow(leaf) and has_memory(leaf) and bool(leaf.numel()) and is_narrow(self.values.of(leaf))
