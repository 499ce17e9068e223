"""How far each event of a trace is from the one that it stands for in a stored trace."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from gm.limits import COARSE, FINE
from gm.run.trace.alignment import aligned
from gm.run.trace.calls import Trace, distance

_LEAST_NOISE = 2**-25  # of a tensor's norm: rounding each element once to float32
_REORDERED = 1e-3  # of a tensor's norm: a hundred times the float32 noise of the deepest models
LEAST_NORM_NOISE = 1e-6  # two probes can agree on a norm by luck, so it gets the noise typical of a deep model


class Drift(NamedTuple):
    stored: int  # the event that it is set against
    share: float  # of that tensor's size
    ratio: float  # of its limit


def drifts(now: Trace, stored: Trace, *, rounds_itself: bool) -> dict[int, Drift]:
    """By event, for those that have a counterpart."""
    if not (pairs := aligned(now, stored)):
        return {}
    mine, theirs = torch.tensor(list(pairs), device="cpu"), torch.tensor(list(pairs.values()), device="cpu")
    size = stored.prints[theirs, 0].double()
    moved, limit = moved_and_limit(
        distance(now.prints[mine], stored.prints[theirs]), stored.noise[theirs], size, rounds_itself
    )
    if now.counts is not None and stored.counts is not None:  # as when one attention kernel also returns its weights
        moved = moved.masked_fill(now.counts[mine] != stored.counts[theirs], 0)
    shares, ratios = (torch.where(moved == 0, 0.0, moved / each).tolist() for each in (size, limit))
    return dict(zip(pairs, map(Drift, pairs.values(), shares, ratios), strict=True))


def moved_and_limit(moved: Tensor, noise: Tensor, size: Tensor, rounds_itself: bool) -> tuple[Tensor, Tensor]:
    """Where mere noise reorders rows, as after a detector's sort, only the norm says anything."""
    factor = 2 * COARSE.margin if rounds_itself else FINE.margin
    reordered = (noise[:, 0] > _REORDERED * size) & (not rounds_itself)
    least = torch.where(reordered, LEAST_NORM_NOISE, _LEAST_NOISE) * size
    column = reordered.long()[:, None]
    return moved.gather(1, column)[:, 0], factor * torch.maximum(noise.gather(1, column)[:, 0].double(), least)
