"""Refusing to record a check that would pass a change of 1%."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from gm.compare.comparators.base import tensors_of
from gm.compare.comparators.custom import Custom
from gm.compare.discrete import is_discrete
from gm.compare.outputs import Output
from gm.judge.examination import Examination
from gm.key import Precision
from gm.measure.refusals import is_zero, refusal
from gm.result import TOO_BLUNT
from gm.run.float64 import Float64
from gm.schema import Limit
from gm.tensors.kinds import comparable, is_inexact

_NO_ROUNDING = 0.05  # a kernel's limit is above this only if it is over three roundings of bfloat16 off


def is_blunt(output: Output, limit: Limit) -> bool:
    """Whether the whole of it could grow by 1% and pass. What is zero or discrete cannot grow by that little.

    With a comparator of their own the user says what matters, and that may not be the size.
    """
    floats = {field: each for field, each in tensors_of(output.fields).items() if is_inexact(each)}
    if (
        not floats
        or output.is_beside
        or isinstance(output.comparator, Custom)
        or is_discrete(output)
        or is_zero(output)
    ):
        return False
    grown = {field: comparable(each) * (1 + TOO_BLUNT) for field, each in floats.items()}
    return output.comparator.agrees(output.fields | grown, output.fields, limit)


def require_sharp(outputs: Iterable[Output], limits: Mapping[str, Limit], precision: Precision, why: str) -> None:
    """`outputs` are those that no reference checks sharply, and `why` is the reason for that."""
    for output in outputs:
        if not output.tolerance and is_blunt(output, limits[output.path]):
            problem = f"At {precision}, {output.name} could grow by {TOO_BLUNT:.0%} and pass: {why.rstrip('.')}."
            raise refusal("blunt", output.path, problem)


def why_wide(float64: Float64) -> str:
    """Why the limit of a reference may be that wide."""
    if modules := sorted(float64.runner.parts.label(name) or "the model" for name in float64.run().coarse):
        return f"{modules[0]} runs a 16-bit kernel that gm cannot see, and that `gm.reference` has given no formula"
    return "even in float64, last bits move it so far"


def require_examined(examination: Examination, precision: Precision) -> None:
    """For a model that has a reference."""
    if examination.obstacle:
        raise refusal("blunt", "output", f"At {precision}, the operator check cannot be made: {examination.obstacle}.")
    for place, least in examination.kernels.items():
        if least > _NO_ROUNDING:
            problem = f"At {precision}, {place} is further from float64 than rounding explains"
            raise refusal("blunt", "output", f"{problem}, and could change by {least:.0%} and pass.")
