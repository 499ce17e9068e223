"""Whether a run keeps the course that it takes in float64, where gm cannot follow its operators.

That is so in a form and in compiled code. The eager run then shows how far rounding may take each step.

The test ends at the first overflow, and at the step from which a chaotic run is held. Before it, a form's real run has
to yield what the eager one does in its first two steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gm.compare.kernel import clipped
from gm.judge.steps import path_of
from gm.limits import COURSE_GRADIENTS, COURSE_UPDATES, Rule
from gm.result import Difference
from gm.run.nudge import Perturbation
from gm.run.trace.prints import Prints, lined_up, size_of
from gm.schema import Column, ColumnKind
from gm.tensors.kinds import unit_of

_RULES: dict[ColumnKind, Rule] = {"gradient": COURSE_GRADIENTS, "update": COURSE_UPDATES}
# Eager runs with weights moved by a rounding of bfloat16: four projections measure one only within a factor of 3.
_SAMPLES = 4
_QUANTILE = 0.25  # Adam turns a gradient that is zero but for rounding into a whole step, so many updates say nothing


def off_course(
    runs: Sequence[Prints], exact: Prints, eager: Callable[[Perturbation | None], Prints], held: range | None
) -> list[list[Difference]]:
    """For each of the `runs`, the first gradient or update that is further from float64 than rounding takes it."""
    trusted, count = list[Prints](), held.start if held else len(exact.values)
    for move in (None, *(Perturbation(sample, unit_of(torch.bfloat16)) for sample in range(_SAMPLES))):
        trusted.append(eager(move))
        if not any(found := [_beyond(run, exact, trusted, count) for run in runs]):
            break
    return found


def _beyond(real: Prints, exact: Prints, trusted: Sequence[Prints], count: int) -> list[Difference]:
    """From an overflow on, a GradScaler skips steps that float64 takes."""
    overflows = (site.step or 0 for each in (real, *trusted) if (site := each.first_not_finite("gradient")))
    count, found = min([count, *overflows]), []
    trained = {column.name for column in exact.columns if column.kind == "gradient"} & real.sizes.keys()
    for kind, rule in _RULES.items():
        given = {column.name for column in real.columns if column.kind == kind} if kind == "gradient" else trained
        columns = [
            each for each in exact.columns if each.kind == kind and not each.round and each.name in trained & given
        ]
        if not columns or not count:
            continue
        shares, worst = _shares_off(real, exact, columns, count)
        noise = torch.stack([_shares_off(each, exact, columns, count)[0] for each in trusted]).amax(0)
        limits = shares.new_tensor([rule.limit(each) for each in noise.cummax(0).values.tolist()])
        for step in (shares > limits).nonzero()[:1, 0].tolist():
            site, share, limit = columns[int(worst[step])].at(step), float(shares[step]), float(limits[step])
            detail = f"is right in float64, but that step's real {kind}s are off by {share:.0%}"
            ratio, path = clipped(share / limit), path_of(site)
            found.append(Difference(path=path, kind="distance", ratio=ratio, detail=detail, limit=limit, site=site))
    return sorted(found, key=lambda each: each.site.order)[:1]


def _shares_off(run: Prints, exact: Prints, columns: Sequence[Column], count: int) -> tuple[Tensor, Tensor]:
    """By step: how far they are from those of float64, as a share of their size, and which is furthest."""
    theirs = lined_up(exact, columns, count)
    errors, sizes = size_of(lined_up(run, columns, count) - theirs), size_of(theirs)
    if columns[0].kind == "gradient":
        return (errors.norm(dim=1) / sizes.norm(dim=1)).nan_to_num(0.0, 0.0), errors.argmax(1)
    shares = (errors / sizes).masked_fill(sizes == 0, torch.nan)
    return shares.nanquantile(_QUANTILE, dim=1, interpolation="lower").nan_to_num(0.0), errors.argmax(1)
