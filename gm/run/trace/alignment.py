"""Which event of one trace stands for which of another."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Collection, Hashable, Sequence

from msgspec.structs import replace
from torch import Tensor

from gm.compare.alignment import NEAR, apart, paired
from gm.run.trace.calls import Trace, module_of

_EQUAL = 1e-5  # of a fingerprint: the float32 noise of the deepest models


def aligned(now: Trace, stored: Trace) -> dict[int, int]:
    """By the modules' names. Where those have changed, by near values: in the order of their classes, or in any."""
    names = [
        [(module_of(event), event.is_exit, event.is_backward) for event in trace.events] for trace in (now, stored)
    ]
    kinds = [[(trace.modules[module_of(e)], e.is_exit, e.is_backward) for e in trace.events] for trace in (now, stored)]
    both = [list(zip(*each, strict=True)) for each in zip(names, kinds, strict=True)]
    if sorted(both[0]) == sorted(both[1]):  # the same calls, perhaps in another order
        ordered = zip(*(sorted(range(len(calls)), key=calls.__getitem__) for calls in both), strict=True)
        groups = (list(pairs) for _, pairs in itertools.groupby(ordered, lambda pair: both[0][pair[0]]))
        return dict(sorted(pair for pairs in groups for pair in _in_any_order(now, stored, pairs)))
    if names[0] == names[1] or kinds[0] == kinds[1]:
        return {at: at for at in range(len(now.events))}
    found = {mine: theirs for mine, theirs in _matched(*names).items() if not module_of(now.events[mine])}  # the root's
    by_name, by_kind = _matched(*both), _matched(*kinds)
    near = {mine: theirs for mine, theirs in by_kind.items() if _is_near(now, mine, stored, theirs)}
    for pairs in sorted((by_name, near), key=len, reverse=True):  # a layer that is put into a Sequential moves names
        used = set(found.values())
        found = {mine: theirs for mine, theirs in pairs.items() if theirs not in used} | found
    for theirs, mine in paired(_calls(now, set(found)), _calls(stored, set(found.values()))).items():
        if _is_near(now, mine + 1, stored, theirs + 1):
            found |= {mine: theirs, mine + 1: theirs + 1}
    return dict(sorted(found.items()))


def _in_any_order(now: Trace, stored: Trace, pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """One module's calls may come in another order, as in a loop over a set. They then have the very same values."""
    if len(pairs) == 1:
        return pairs
    sides = zip((now.prints[:, 1].tolist(), stored.prints[:, 1].tolist()), zip(*pairs, strict=True), strict=True)
    by_value = list(zip(*(sorted(events, key=values.__getitem__) for values, events in sides), strict=True))

    def are_equal(each: list[tuple[int, int]]) -> bool:
        return all(apart(now.prints[mine], stored.prints[theirs]) <= _EQUAL for mine, theirs in each)

    return by_value if not are_equal(pairs) and are_equal(by_value) else pairs


def _calls(trace: Trace, taken: Collection[int]) -> dict[int, Tensor]:
    """What enters and leaves each call that makes no other, and has no counterpart yet. By its first event."""
    pairs = enumerate(itertools.pairwise(trace.events))
    inner = (at for at, (first, second) in pairs if not first.is_exit and second == replace(first, role="output"))
    return {at: trace.prints[at : at + 2].flatten() for at in inner if at not in taken and at + 1 not in taken}


def _is_near(now: Trace, mine: int, stored: Trace, theirs: int) -> bool:
    """Four projections of unrelated tensors are near one time in thirty, so the norms have to agree more closely."""
    first, second = now.prints[mine], stored.prints[theirs]
    return apart(first, second) <= NEAR and apart(first[:1], second[:1]) <= NEAR / 2


def _matched(first: Sequence[Hashable], second: Sequence[Hashable]) -> dict[int, int]:
    blocks = difflib.SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
    return {block.a + step: block.b + step for block in blocks for step in range(block.size)}
