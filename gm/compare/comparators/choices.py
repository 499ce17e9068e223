"""Choices made from scores: an argmax, a top-k, or generated tokens."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gm.compare.bounds import Calibration
from gm.compare.comparators.base import (
    Comparator,
    Fields,
    Sample,
    field_difference,
    leaf_difference,
    structural,
    tensors_of,
)
from gm.compare.kernel import clipped, errors, limits, ratios
from gm.errors import UsageError
from gm.names import suggestion
from gm.result import UNBOUNDED, Difference
from gm.schema import Bound, ComparatorSpec, Limit, Node
from gm.tensors.kinds import is_inexact
from gm.tensors.tree import Tree, descend, fields_under

_ALL_SCORES = 2_048  # classes; of a vocabulary larger than this, one step's scores would take 200 kB
_TOP_SCORES = 256  # kept of a larger one: far more than rounding can bring into a tie for the first places
_TIE = 2  # limits: two scores are tied if each can move by its own and meet the other
_LAST_BITS = 2  # roundings at a size of 1 or more: a pick may be made after a softmax, which merges such scores


@dataclass(frozen=True)
class _Table:
    """Choices as [row, step, place] beside their scores as [row, step, class]."""

    picks: Tensor
    scores: Tensor
    classes: Tensor | None  # of the scores, if only the highest were kept
    prompt: Tensor

    def score_of(self, picks: Tensor) -> Tensor:
        """The scores of other picks, and -inf for one that is not among those kept."""
        scores = self.scores[:, : picks.shape[1]].double()
        classes = (
            torch.arange(scores.shape[2], device="cpu")
            if self.classes is None
            else self.classes[:, : picks.shape[1], None]
        )
        return torch.where(picks[..., None] == classes, scores[:, :, None], -math.inf).amax(3)

    def ranks_of(self, picks: Tensor) -> tuple[Tensor, Tensor]:
        """How many scores are above each pick's: clearly, and if those count that are equal but for their last bits."""
        own, scores = self.score_of(picks)[..., None], self.scores[:, : picks.shape[1], None].double()
        unit = max(torch.finfo(self.scores.dtype).eps, torch.finfo(torch.float32).eps)
        slack = _LAST_BITS * unit * own.abs().nan_to_num(posinf=0.0).clamp(min=1)
        return (scores > own + slack).sum(3), (scores >= own - slack).sum(3) - 1


class Choices(Comparator):
    """Compare integer choices that may differ only where the golden's scores were tied within their limit.

    A choice that differs must also follow from the result's own scores.

    `scores` is the path of the scores in the same result. If it leads to one tensor per step, as `generate` returns,
    the choices are a generated sequence, which is compared up to the first such tie. `generated=True` says the same
    of scores stacked as [batch, step, class].
    """

    kind = "choices"
    replaces = "scores"  # it keeps its own

    def __init__(self, scores: str, *, generated: bool = False) -> None:
        self.scores = str(scores)
        self.generated = generated

    @property
    def spec(self) -> ComparatorSpec:
        return ComparatorSpec(self.kind, {"scores": self.scores, "generated": self.generated})

    def takes(self, node: Node, tree: Tree) -> bool:
        leaf = tree.leaves.get(node.path)
        return isinstance(leaf, Tensor) and not is_inexact(leaf) and leaf.dtype != torch.bool

    def claim(self, node: Node, layout: Node) -> dict[str, str]:
        nodes = {found.path: found for found in descend(layout)}
        if self.scores not in nodes:
            raise UsageError(
                f"gm.Choices(scores={self.scores!r}): the output has no such path.{suggestion(self.scores, nodes)} "
                "Hugging Face's `generate` returns scores with `return_dict_in_generate=True, output_scores=True`."
            )
        under = fields_under(nodes[self.scores])
        return {"": node.path} | {f"scores.{field}" if field else "scores": path for field, path in under.items()}

    def keep(self, fields: Fields) -> Fields:
        tensors = tensors_of(fields)
        if len(tensors) != len(fields) or not all(is_inexact(t) and t.ndim for field, t in tensors.items() if field):
            raise UsageError(f"gm.Choices(scores={self.scores!r}) must lead to floating-point scores.")
        picks = tensors.pop("")
        scores = tensors["scores"] if "scores" in tensors else torch.stack(list(tensors.values()), -2)
        generated = self.generated or "scores" not in tensors
        if not _fit(picks, scores, generated):
            raise UsageError(
                f"gm.Choices: choices of shape {list(picks.shape)} do not fit scores of shape {list(scores.shape)}. "
                "It takes an argmax or a top-k over the last dimension, or greedy generation without beams."
            )
        kept: Fields = {"": picks, "scores": scores, "generated": json.dumps(generated)}
        if scores.shape[-1] > _ALL_SCORES:
            places = picks.shape[-1] if picks.ndim == scores.ndim else 1
            top = scores.float().topk(min(scores.shape[-1], _TOP_SCORES + places))
            kept |= {"scores": scores.gather(-1, top.indices), "classes": top.indices.int()}
        return kept

    def bounds(self, expected: Fields, samples: Sequence[Sample], calibration: Calibration) -> dict[str, Bound]:
        before, stored, found = _table(expected), tensors_of(expected)["scores"], []
        for sample in samples:
            now = _table(sample.fields)
            if _are_alike(now, before):
                error = torch.maximum(errors(_in_step(now, before), before.scores), _by_class(now, before)[0] / _TIE)
                found.append(sample.error(error.view(stored.shape)))
        return {"scores": calibration.bound(stored, found)}

    def differences(self, path: str, actual: Fields, expected: Fields, limit: Limit) -> list[Difference]:
        now, before = _table(actual), _table(expected)
        if not _are_alike(now, before):
            shapes = [list(tensors_of(fields)[""].shape) for fields in (actual, expected)]
            return [structural(path, f"has shape {shapes[0]}, expected {shapes[1]}, or its scores changed shape")]
        bound, stored = limit.bounds.get("scores"), tensors_of(expected)["scores"]
        scores = field_difference(self.scores, _in_step(now, before).view(stored.shape), stored, bound, limit.source)
        room = limits(stored, bound).reshape(before.scores.shape)
        if before.classes is not None and not scores.failed:
            scores = max(
                scores, _class_difference(self.scores, now, before, room, limit.source), key=lambda found: found.ratio
            )
        if not torch.equal(now.prompt, before.prompt):
            return [leaf_difference(path, now.prompt, before.prompt, None, limit.source), scores]
        return [_choice_difference(path, now, before, room), scores]

    def lined_up(self, actual: Fields, expected: Fields) -> Fields:
        now, before = _table(actual), _table(expected)
        shape = tensors_of(expected)["scores"].shape
        return {"scores": _in_step(now, before).view(shape)} if _are_alike(now, before) else {}

    def is_finite(self, fields: Fields) -> bool:
        """Generation rules out a token by giving it -inf."""
        return bool((tensors_of(fields)["scores"] < math.inf).all())


def _fit(picks: Tensor, scores: Tensor, generated: bool) -> bool:
    if not generated:
        return scores.shape[:-1] in (picks.shape, picks.shape[:-1])
    return (
        scores.ndim > 1
        and picks.ndim > 0
        and picks.shape[:-1] == scores.shape[:-2]
        and picks.shape[-1] >= scores.shape[-2]
    )


def _table(fields: Fields) -> _Table:
    tensors = tensors_of(fields)
    steps = tensors["scores"].shape[-2] if fields["generated"] == "true" else 1
    scores = tensors["scores"].reshape(-1, steps, tensors["scores"].shape[-1])
    classes = tensors["classes"].reshape(scores.shape) if "classes" in tensors else None
    picks = tensors[""].reshape(len(scores), -1).long()
    if fields["generated"] == "true":
        return _Table(picks[:, -steps:, None], scores, classes, picks[:, :-steps])
    return _Table(picks[:, None], scores, classes, picks[:, :0])


def _are_alike(now: _Table, before: _Table) -> bool:
    """All sizes must agree but the number of steps, which a tie can change."""
    first, second = (
        (len(t.picks), t.picks.shape[2], t.scores.shape[2], t.prompt.shape, t.classes is None) for t in (now, before)
    )
    return first == second


def _shared_steps(now: _Table, before: _Table) -> Tensor:
    """As [row, step]: whether all earlier picks were the same, so that both runs scored the same sequence."""
    steps = min(now.picks.shape[1], before.picks.shape[1])
    differs = (now.picks[:, :steps] != before.picks[:, :steps]).any(2).long()
    return differs.cumsum(1) - differs == 0


def _in_step(now: _Table, before: _Table) -> Tensor:
    """The actual scores where they can be compared, and the expected ones elsewhere."""
    shared = _shared_steps(now, before)
    steps = shared.shape[1]
    scores = before.scores.to(torch.promote_types(now.scores.dtype, before.scores.dtype), copy=True)
    scores[:, :steps][shared] = now.scores[:, :steps][shared].to(scores.dtype)
    return scores


def _by_class(now: _Table, before: _Table) -> tuple[Tensor, Tensor]:
    """In the golden's order: how far each kept class's own score has moved at least, and that class.

    A class that is no longer among the highest has fallen to the cut-off at least. Another has then risen from the
    golden's cut-off at least, and is counted in its place if it moved further.
    """
    moved = torch.zeros(before.scores.shape, dtype=torch.float64, device="cpu")
    if now.classes is None or before.classes is None:
        return moved, torch.zeros(0, device="cpu")
    shared = _shared_steps(now, before)
    steps = shared.shape[1]
    a, e = (table.scores[:, :steps].double()[shared] for table in (now, before))
    ours, theirs = (classes[:, :steps][shared].long() for classes in (now.classes, before.classes))
    (place, stayed), (_, known) = _find(theirs, ours), _find(ours, theirs)
    error = errors(torch.where(stayed, a.gather(1, place), torch.minimum(e, a[:, -1:])), e)
    risen = torch.zeros_like(error).masked_scatter_(~stayed, errors(a, torch.minimum(a, e[:, -1:]))[~known])
    classes = before.classes.to(torch.long, copy=True)
    classes[:, :steps][shared] = torch.where(risen > error, theirs.masked_scatter(~stayed, ours[~known]), theirs)
    moved[:, :steps][shared] = torch.maximum(error, risen)
    return moved, classes


def _find(wanted: Tensor, among: Tensor) -> tuple[Tensor, Tensor]:
    """Row by row: where each wanted class is, and whether it is there at all."""
    ordered, order = among.sort(1)
    at = torch.searchsorted(ordered, wanted).clamp(max=among.shape[1] - 1)
    return order.gather(1, at), ordered.gather(1, at) == wanted


def _class_difference(path: str, now: _Table, before: _Table, room: Tensor, source: str) -> Difference:
    """The highest scores are kept in order, so they can all agree while other classes hold them."""
    moved, classes = _by_class(now, before)
    ratio = ratios(moved, _TIE * room)
    if not ratio.any():
        return Difference(path=path, kind="choice", ratio=0.0)
    at = tuple((ratio == ratio.max()).nonzero()[0].tolist())
    step = f", step {at[1]}" if ratio.shape[1] > 1 else ""
    return Difference(
        path=path,
        kind="choice",
        ratio=clipped(float(ratio[at])),
        detail=f"row {at[0]}{step}: the score of class {int(classes[at])} moved by at least {float(moved[at]):.3g} "
        f"(a tie is {_TIE * float(room[at]):.2g})",
        count=int((ratio > 1).sum()),
        total=ratio.numel(),
        source=source,
    )


def _choice_difference(path: str, now: _Table, before: _Table, limit: Tensor) -> Difference:
    shared = _shared_steps(now, before)
    picks, wanted = now.picks[:, : shared.shape[1]], before.picks[:, : shared.shape[1]]
    changed = (picks != wanted) & shared[..., None]
    if not changed.any():
        short = now.picks.shape[1] != before.picks.shape[1]
        detail = f"has {now.picks.shape[1]} steps, expected {before.picks.shape[1]}" if short else ""
        return Difference(path=path, kind="choice", ratio=UNBOUNDED if short else 0.0, detail=detail)
    theirs, ours = before.score_of(wanted), before.score_of(picks)
    gap = (theirs - ours).abs().nan_to_num(math.inf, math.inf)
    limit_of = replace(before, scores=limit).score_of
    room = limit_of(wanted).clamp(min=0) + limit_of(picks).clamp(min=0)
    repeated = (picks[..., None] == picks[..., None, :]).sum(3) > 1
    ratio = torch.where(changed, torch.where(repeated, math.inf, (gap / room).nan_to_num(0.0, math.inf)), -1.0)
    (best, worst), (wanted_best, wanted_worst) = now.ranks_of(picks), before.ranks_of(wanted)
    is_unfounded = changed & (ratio <= 1) & ((best > wanted_worst) | (worst < wanted_best))
    ratio = ratio.masked_fill(is_unfounded, math.inf)
    at = tuple((ratio == ratio.max()).nonzero()[0].tolist())
    why = f"whose scores were {float(gap[at]):.3g} apart (a tie is {float(room[at]):.2g})"
    if is_unfounded[at]:
        why = f"and no tie explains that: its own scores rank it {int(best[at]) + 1}, not {int(wanted_best[at]) + 1}"
    place = f"step {at[1]}" if before.picks.shape[1] > 1 else f"place {at[2]}"
    return Difference(
        path=path,
        kind="choice",
        ratio=min(float(ratio[at]), UNBOUNDED),
        detail=f"row {at[0]}, {place}: chose {int(picks[at])}, expected {int(wanted[at])}, {why}",
        count=int((ratio > 1).sum()),
        total=before.picks.numel(),
    )
