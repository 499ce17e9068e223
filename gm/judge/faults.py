"""What the real pass can get wrong although the program is the same function."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gm.judge.gain import Line
from gm.run.kernels.arguments import Part
from gm.run.operators import Call
from gm.schema import RelativeError, Site

# module: its code has lost accuracy. kernel: it runs one that gm cannot see. compiled: that code rounds worse than the
# eager code. gap: a result is not as far from float64 as it was. step: one of a run has lost accuracy.
# overflow: a run holds NaN or infinity. whole: with its kernels, the model is not what it is with their formulas.
Kind = Literal["module", "kernel", "compiled", "gap", "step", "overflow", "whole"]
_NO_SIZE = RelativeError(0, 0)


@dataclass(frozen=True)
class Fault:
    kind: Kind
    site: Site
    error: RelativeError
    limit: RelativeError
    path: str = ""  # of the output, if it shows in one

    @classmethod
    def by_rms(cls, kind: Kind, site: Site, error: float, limit: float, path: str = "") -> Fault:
        return cls(kind, site, RelativeError(error, error), RelativeError(limit, limit), path)


@dataclass(frozen=True)
class OperatorFault:
    call: Call  # with copies of its arguments, on the CPU
    site: Site
    result: int  # which of its tensors is furthest off
    error: RelativeError
    limit: RelativeError

    @property
    def operator(self) -> str:
        return self.call.operator.label


@dataclass(frozen=True)
class Evidence:
    """The tensors of the call at fault."""

    arguments: dict[str, Tensor]
    wanted: set[str]  # those that need a gradient
    autocast: torch.dtype | None
    upstream: dict[Part, Tensor]
    expected: Tensor | None  # what the part that is off should be. None if it should have stayed as it was


@dataclass(frozen=True)
class KernelFault:
    # error, gain: a part is too far from the formula's. shift: its gain is not what a golden has measured.
    # overwrite: the kernel writes into it, and the formula does not. read: and other code goes on to use it.
    kind: Literal["error", "gain", "shift", "overwrite", "read"]
    operator: str  # the kernel's name
    site: Site
    part: Part
    error: RelativeError = _NO_SIZE
    limit: RelativeError = _NO_SIZE
    number: int = 0  # among that kernel's calls in the pass
    is_region: bool = False  # of compiled code
    line: Line | None = None  # the one row or column that has the gain


AnyFault = Fault | OperatorFault | KernelFault
