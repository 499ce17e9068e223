"""One run from those of several ranks, which can be set against that of one process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gm.errors import UsageError
from gm.run.trace.prints import (
    BATCH,
    ROWS,
    USED_GRADIENT,
    Evaluation,
    Prints,
    StepOutputs,
    lined_up,
    setting_at,
    size_of,
)
from gm.schema import Column, Settings

_SAME = 1e-9  # of a fingerprint: what a collective has handed to all ranks has the same bits on each


def joined(ranks: Sequence[StepOutputs]) -> StepOutputs:
    """What a script without an optimizer gives is its first rank's. The others' counts as an evaluation."""
    if len(ranks) == 1:
        return ranks[0]
    prints, trains = [each.prints for each in ranks], ranks[0].returns
    if trains and len(counts := {len(each.values) for each in prints}) > 1:
        raise UsageError(f"One rank takes {min(counts)} steps, and another {max(counts)}. Give all as many batches.")
    columns = sorted(dict.fromkeys(c for each in prints for c in each.columns), key=lambda column: column.order)
    values = torch.stack([lined_up(each, columns, len(prints[0].values)) for each in prints])
    is_apart = (size_of(values - values[0]) > _SAME * size_of(values[0])).any(0)
    apart = {column: is_apart[:, at].nonzero()[:1, 0].tolist() for at, column in enumerate(columns)}
    shares = [_shares(column, len(ranks)) for column in columns]
    whole = Prints(
        tuple(columns),
        (values * torch.stack(shares, 1)[:, None, :, None]).sum(0) if columns else values[0],
        {name: size for each in reversed(prints) for name, size in each.sizes.items()},
        [(step, round, loss / len(ranks)) for each in prints for step, round, loss in each.losses],
        _evaluations(prints if trains else prints[1:]),
        _settings(prints),
        len(ranks),
        is_unreduced=any(steps for column, steps in apart.items() if column.kind == "gradient"),
        apart_at=min(
            (s for column, steps in apart.items() for s in steps if column.name == USED_GRADIENT), default=None
        ),
    )
    return replace(ranks[0], prints=whole).with_what_steps_show()


def _shares(column: Column, count: int) -> Tensor:
    """Batches add up and gradients are averaged. Unequal shares keep wrong replicas from averaging to a right one."""
    ones = torch.ones(count, dtype=torch.float64, device="cpu")
    if column.kind == "clue" and column.name in (BATCH, ROWS):
        return ones
    shares = ones.cumsum(0) if column.kind in ("update", "clue") else ones
    return shares / shares.sum()


def _settings(prints: Sequence[Prints]) -> Settings:
    """The values that any rank has."""
    found: Settings = {}
    for name in dict.fromkeys(name for each in prints for name in each.settings):
        own = [each.settings.get(name, {}) for each in prints]
        found[name] = {
            at: tuple(sorted({v for each in own for v in setting_at(each, at)})) for at in sorted(set().union(*own))
        }
    return found


def _evaluations(prints: Sequence[Prints]) -> dict[int, Evaluation]:
    """One that every rank makes counts once."""
    found: dict[int, list[Evaluation]] = {}
    for step, own in (item for each in prints for item in each.evaluations.items()):
        if not any(torch.allclose(own.total, other.total, _SAME, 0) for other in found.setdefault(step, [])):
            found[step].append(own)
    return {step: Evaluation.of(parts) for step, parts in found.items()}
