"""Whether the real run of a form keeps the course that it takes in float64, at every step.

gm cannot measure each step's own rounding inside an engine. So the eager run shows how far rounding may take a step.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gm.compare.kernel import clipped
from gm.forms.comparison import Comparison, FormRuns
from gm.forms.source import Conditions, Perturbation
from gm.judge.steps import path_of
from gm.limits import COURSE_GRADIENTS, COURSE_UPDATES, Rule
from gm.result import Difference
from gm.run.steps.prints import Prints, lined_up, prints_of, size_of
from gm.schema import Column, ColumnKind
from gm.tensors.kinds import unit_of

_RULES: dict[ColumnKind, Rule] = {"gradient": COURSE_GRADIENTS, "update": COURSE_UPDATES}
# Eager runs with weights moved by a rounding of bfloat16: four projections measure one only within a factor of 3.
_SAMPLES = 4
_QUANTILE = 0.25  # Adam turns a gradient that is zero but for rounding into a whole step, so many updates say nothing


def off_course(runs: FormRuns, real: Comparison, exact: Conditions) -> list[list[Difference]]:
    """For each rank, the first gradient or update that is further from float64 than rounding takes it."""
    wide, trusted = prints_of(runs.of_eager(exact)), [prints_of(runs.of_eager(real.conditions))]
    count = exact.held.start if exact.held else len(wide.values)
    for sample in range(_SAMPLES + 1):
        found = [_beyond(prints_of(outputs), wide, trusted, count) for outputs in real.ranks]
        if not any(found) or sample == _SAMPLES:
            break
        trusted.append(
            prints_of(runs.of_eager(replace(real.conditions, move=Perturbation(sample, unit_of(torch.bfloat16)))))
        )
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
