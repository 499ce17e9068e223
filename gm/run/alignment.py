"""Which event of one trace stands for which of another."""

from __future__ import annotations

import difflib
from collections.abc import Hashable, Sequence

from gm.compare.alignment import NEAR, apart
from gm.run.trace import Trace


def aligned(now: Trace, stored: Trace) -> dict[int, int]:
    """By the modules' names. Where those have changed, by their classes and their order, if the values are near."""
    names = [[(event.module, event.leaving, event.backward) for event in trace.events] for trace in (now, stored)]
    kinds = [[(trace.modules[e.module], e.leaving, e.backward) for e in trace.events] for trace in (now, stored)]
    both = [list(zip(*each, strict=True)) for each in zip(names, kinds, strict=True)]
    if sorted(both[0]) == sorted(both[1]):  # the same calls, perhaps in another order
        return dict(sorted(zip(*(sorted(range(len(calls)), key=calls.__getitem__) for calls in both), strict=True)))
    if names[0] == names[1] or kinds[0] == kinds[1]:
        return {at: at for at in range(len(now.events))}
    found = {mine: theirs for mine, theirs in _matched(*names).items() if not now.events[mine].module}  # the root's
    by_name, by_kind = _matched(*both), _matched(*kinds)
    near = {mine: theirs for mine, theirs in by_kind.items() if apart(now.prints[mine], stored.prints[theirs]) <= NEAR}
    for pairs in sorted((by_name, near), key=len, reverse=True):  # a layer that is put into a Sequential moves names
        used = set(found.values())
        found = {mine: theirs for mine, theirs in pairs.items() if theirs not in used} | found
    return dict(sorted(found.items()))


def _matched(first: Sequence[Hashable], second: Sequence[Hashable]) -> dict[int, int]:
    blocks = difflib.SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
    return {block.a + step: block.b + step for block in blocks for step in range(block.size)}
