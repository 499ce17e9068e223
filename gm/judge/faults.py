"""What the real pass can get wrong although the program is the same function."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gm.run.operators import Call
from gm.schema import RelativeError, Site

# module: its code has lost accuracy. kernel: it runs one that gm cannot see. compiled: that code rounds worse than the
# eager code. gap: a result is not as far from float64 as it was. step: one of a run has lost accuracy.
# overflow: a run holds NaN or infinity.
Kind = Literal["module", "kernel", "compiled", "gap", "step", "overflow"]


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
