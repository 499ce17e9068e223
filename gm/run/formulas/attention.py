"""torch's fused attention kernels and their backward passes, a block of queries at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gm.run.formulas.pieces import Widen, piece_of
from gm.run.operators import Call
from gm.tensors.kinds import is_dense

_WITHOUT_FORMULA = ("dropout_p", "seqlen_k", "seqused_k", "alibi_slopes", "window_size", "block_table", "q_descale")


@dataclass(frozen=True)
class _Attention:
    """Each tensor is [batch, head, position, channel]."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    scale: float
    ends_together: bool  # the last query stands at the last key, and not the first at the first
    before: float  # how many keys before and after its own place a query sees
    after: float

    def blocks(self, widen: Widen) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
        """Rows of queries, the keys that any of them sees, their probabilities, and the logarithm of their divisor."""
        length, keys = self.query.shape[-2], self.key.shape[-2]
        count = max(1, piece_of(self.query) // max(1, math.prod(self.query.shape[:-2]) * keys))
        for start in range(0, max(length, 1), count):
            rows = slice(start, min(start + count, length))
            first, last = (row + (keys - length) * self.ends_together for row in (start, rows.stop - 1))
            seen = _within(first - self.before, last + self.after + 1, keys)
            scores = (self.query[..., rows, :] * self.scale) @ self.key[..., seen, :].mT
            if self.bias is not None:
                bias = self.bias.expand(*self.bias.shape[:-1], keys)[..., seen]
                scores += widen(bias if bias.shape[-2] == 1 else bias[..., rows, :])
            edges = _within(seen.start, last - self.before, keys), _within(first + self.after + 1, seen.stop, keys)
            for edge in (each for each in edges if each.start < each.stop):
                places = torch.arange(first, last + 1, device=scores.device)
                ahead = torch.arange(edge.start, edge.stop, device=scores.device) - places[:, None]
                part = scores[..., edge.start - seen.start : edge.stop - seen.start]
                part.masked_fill_((ahead > self.after) | (ahead < -self.before), -math.inf)
            yield rows, seen, *_softmax(scores)


def _within(start: float, stop: float, keys: int) -> slice:
    start = int(min(max(start, 0), keys))
    return slice(start, int(min(max(stop, start), keys)))


def _softmax(scores: Tensor) -> tuple[Tensor, Tensor]:
    """In place. A query that sees nothing gets zeros."""
    if not scores.shape[-1]:
        return scores, scores.new_full(scores.shape[:-1], -math.inf)
    top = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
    total = scores.sub_(top).exp_().sum(-1, keepdim=True)
    return scores.div_(total.clamp(min=1)), total.log_().add_(top).squeeze(-1)


def formula_of(call: Call) -> Callable[[Call, Widen], Any] | None:
    others = (call.argument(name) for name in _WITHOUT_FORMULA)
    if call.operator.writes or any(isinstance(each, Tensor) or each for each in others):
        return None
    return (backward if call.operator.is_backward else forward) if all(map(is_dense, call.tensors())) else None


def bias_of(call: Call) -> Tensor | None:
    return _named(call, "attn_mask", "attn_bias", "bias")


def forward(call: Call, widen: Widen) -> tuple[Tensor, Tensor | None]:
    whole = _attention(call, widen)
    result = whole.query.new_zeros(*whole.query.shape[:-1], whole.value.shape[-1])
    totals = whole.query.new_zeros(whole.query.shape[:-1])
    for queries, _, part in _sequences(call, whole):
        for rows, seen, odds, total in part.blocks(widen):
            result[..., queries, :][..., rows, :] = odds @ part.value[..., seen, :]
            totals[..., queries][..., rows] = total
    has_totals = "flash" in call.operator.name and call.argument("query").ndim == 4  # the others pad theirs
    return _as_given(call, result), totals if has_totals else None


def backward(call: Call, widen: Widen) -> tuple[Tensor | None, ...]:
    whole = _attention(call, widen)
    upstream, result = (_by_head(call, widen(each)) for each in (call.args[0], call.argument("out")))
    mean = (upstream * result).sum(-1, keepdim=True)
    of_query, of_key, of_value = map(torch.zeros_like, (whole.query, whole.key, whole.value))
    is_wanted = call.argument("bias_requires_grad") or (call.argument("grad_input_mask") or [False])[-1]
    of_bias = mean.new_zeros(*mean.shape[:-1], whole.key.shape[-2]) if is_wanted else None
    for queries, keys, part in _sequences(call, whole):
        for rows, seen, odds, _ in part.blocks(widen):
            own = upstream[..., queries, :][..., rows, :]
            of_scores = (own @ part.value[..., seen, :].mT).sub_(mean[..., queries, :][..., rows, :]).mul_(odds)
            of_query[..., queries, :][..., rows, :] = of_scores @ part.key[..., seen, :] * part.scale
            of_key[..., keys, :][..., seen, :] += of_scores.mT @ part.query[..., rows, :] * part.scale
            of_value[..., keys, :][..., seen, :] += odds.mT @ own
            if of_bias is not None:
                of_bias[..., rows, seen] = of_scores
    heads = _by_head(call, call.argument("key")).shape[-3]
    of_key, of_value = (each.unflatten(-3, (heads, -1)).sum(-3) for each in (of_key, of_value))
    found = tuple(_as_given(call, each) for each in (of_query, of_key, of_value))
    return found if of_bias is None else (*found, of_bias)


def _attention(call: Call, widen: Widen) -> _Attention:
    query, key, value = (_by_head(call, widen(call.argument(name))) for name in ("query", "key", "value"))
    if (group := query.shape[-3] // key.shape[-3]) > 1:
        key, value = key.repeat_interleave(group, -3), value.repeat_interleave(group, -3)
    scale, kind = call.argument("scale"), call.argument("custom_mask_type")
    before, after = (
        math.inf if size is None or size < 0 else size
        for size in (call.argument("window_size_left"), call.argument("window_size_right"))
    )
    return _Attention(
        query,
        key,
        value,
        bias_of(call),
        query.shape[-1] ** -0.5 if scale is None else scale,
        kind == 2 or ("flash" in call.operator.name and query.is_cuda),
        before,
        0 if kind or call.argument("is_causal") else after,
    )


def _sequences(call: Call, whole: _Attention) -> Iterator[tuple[slice, slice, _Attention]]:
    """The queries and keys of each sequence, if several are packed into one."""
    ends = [_named(call, f"cum_seq_{side}", f"cu_seqlens_{side}") for side in "qk"]
    if ends[0] is None or ends[1] is None or not ends[0].numel() or _is_by_head(call):
        yield slice(None), slice(None), whole
        return
    for pair in zip(itertools.pairwise(ends[0].tolist()), itertools.pairwise(ends[1].tolist()), strict=True):
        queries, keys = (slice(*each) for each in pair)
        key, value = whole.key[..., keys, :], whole.value[..., keys, :]
        yield queries, keys, replace(whole, query=whole.query[..., queries, :], key=key, value=value)


def _is_by_head(call: Call) -> bool:
    return "scaled_dot_product" in call.operator.name


def _by_head(call: Call, tensor: Tensor) -> Tensor:
    return tensor if _is_by_head(call) else tensor.transpose(-2, -3)


_as_given = _by_head  # a transposition undoes itself


def _named(call: Call, *names: str) -> Tensor | None:
    return next((found for name in names if (found := call.argument(name)) is not None), None)
