"""Finding the tensors that a result was decided by. Each is kept whole, so it does not matter what decides by it.

`(scores)` are behind the result's own labels, tokens and masks. `(picks)` are behind any other decision, if they come
from a product that nothing else shows: one whose only way to the result is through an index, a gate or a quantiser.
"""

from __future__ import annotations

import itertools
import traceback
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gm.compare.comparators.base import Fields, tensors_of
from gm.compare.comparators.folded import Folded
from gm.compare.discrete import are_all_discrete, holds_steps, is_discrete
from gm.compare.outputs import Outputs
from gm.run.decisions import COMPARISONS, POOLS, is_sampled, kind_of
from gm.run.draws.odds import odds_of
from gm.run.operators import Call, Operator
from gm.run.scores.kept import Kept, Ranker, summary_of
from gm.run.scores.lineage import Lineage, place_of
from gm.run.steps.progress import Follower
from gm.run.stream import Proceed
from gm.run.trace.prints import StepOutputs
from gm.tensors.kinds import has_memory, is_float8, is_inexact, widened
from gm.tensors.masks import MASK
from gm.tensors.storages import ByStorage
from gm.tensors.tree import tensors_in

_NONE = frozenset[int]()
_NEAR = 8  # frames, between an escape and the code that makes it


@dataclass
class _Reached:
    """The decisions that may be behind one step's result."""

    as_tensors: set[int] = field(default_factory=set)
    escaped: set[int] = field(default_factory=set)  # to Python or NumPy, which may make anything of them
    logged: set[int] = field(default_factory=set)  # as single floats or booleans, which are mostly for logs and asserts


class Scores(Follower):
    """Follows each decision into the tensors that are made of it alone, and each product into all others."""

    def __init__(self, *, with_picks: bool) -> None:
        self._kept: list[Kept] = []
        self._ranker = Ranker()
        self._made_of = ByStorage[frozenset[int]]()
        self._firsts = ByStorage[dict[object, int]]()
        self._lineage, self._shown = Lineage(), set[int | None]()  # the nodes of the results
        self._with_picks = with_picks
        self._now, self._reached = _Reached(), dict[int, _Reached]()  # by step

    def wants(self, operator: Operator) -> bool:
        return operator.kind not in ("view", "blank") and not operator.is_backward

    def operator(self, call: Call, proceed: Proceed) -> Any:
        if not self.wants(operator := call.operator):
            return proceed(call)
        if operator.name == "_local_scalar_dense":
            is_logged = call.args[0].is_floating_point() or call.args[0].dtype == torch.bool
            (self._now.logged if is_logged else self._now.escaped).update(self._leaving(call.args[0]))
            return proceed(call)
        kind = "selection" if operator.name in POOLS else kind_of(call)  # the model may go on with a pool's indices
        sources, given = _NONE, list(filter(has_memory, call.tensors()))
        for own in filter(None, map(self._made_of.get, given)) if self._made_of else ():
            sources |= own
        if not (sources or kind or self._with_picks):  # and so nothing that it writes into is made of decisions
            return proceed(call)
        smooth = list(filter(self._is_smooth, given)) if sources or kind else given
        if kind and smooth:
            sources |= self._decided(call, smooth)
        result, follow = proceed(call), []
        for tensor in filter(has_memory, (*tensors_in(result), *call.written())):
            if sources and (kind == "step" or not smooth or not is_inexact(tensor)):
                self._made_of.set(tensor, sources)
                self._lineage.cut(tensor)
                continue
            if sources:
                self._made_of.discard(tensor)
            if is_inexact(tensor):
                follow.append(tensor)
        if follow and self._with_picks:
            self._lineage.note(call, given, follow)
        return result

    def escape(self, tensor: Tensor, module: str | None, *, is_copy: bool) -> Tensor:
        self._now.escaped |= _NONE if _is_printed() else self._leaving(tensor)
        return tensor

    def backward_ends(self, gradients: Mapping[str, Tensor]) -> None:
        self._with_picks &= not gradients

    def step_ends(self, value: Any) -> None:
        tensors = list(filter(has_memory, tensors_in(value)))
        self._now.as_tensors.update(*map(self._sources, tensors))
        self._shown.add(self._lineage.node_for(tensors))
        self._reached[self.progress.step], self._now = self._now, _Reached()

    def result(self, value: Any) -> None:
        if not self._reached:
            self.step_ends(value)

    def added_to(self, outputs: Outputs) -> Outputs:
        """Gradients show all products."""
        trains = isinstance(outputs, StepOutputs) and outputs.prints.has_gradients
        replaced = {each.comparator.replaces for each in outputs}
        has_own = "scores" in replaced and not any(map(is_discrete, outputs))
        scores = {} if has_own else self._behind_labels(outputs, trains)
        picks = {} if trains or "picks" in replaced else self._behind_the_rest(set().union(*scores.values()))
        outputs = outputs.with_beside("scores", self._folded(scores), Folded())
        return outputs.with_beside("picks", self._folded(picks), Folded())

    def _behind_labels(self, outputs: Outputs, trains: bool) -> dict[int, set[int]]:
        """By step, from the likeliest source that has any. What has escaped never counts in training."""
        labelled = _steps_with_labels(outputs) if any(own.escaped for own in self._reached.values()) else set()
        is_unchecked, found = are_all_discrete(outputs), {}
        for step, own in self._reached.items():
            escaped = {at for at in own.escaped if not self._kept[at].is_outside} or own.escaped
            outside = escaped or own.logged if is_unchecked else escaped if step in labelled else set()
            if numbers := own.as_tensors or (set() if trains else outside):
                found[step] = numbers
        return found

    def _behind_the_rest(self, scores: set[int]) -> dict[int, set[int]]:
        """What has gone to NumPy counts only if no decision shows its product, and a log or an assert only last."""
        logged = set().union(*(own.logged for own in self._reached.values()))
        shown, found = self._shown | {self._kept[at].node for at in scores}, defaultdict(set)
        by_rank = defaultdict[tuple[bool, bool], dict[int, Kept]](dict)
        for at, each in enumerate(self._kept):
            if each.step in self._reached:
                by_rank[at in logged, each.is_outside][at] = each
        for rank in sorted(by_rank):
            beyond = self._lineage.beyond(shown)
            for at, each in by_rank[rank].items():
                if each.node in beyond and not holds_steps(each.fold.sums):
                    shown.add(each.node)
                    found[each.step].add(at)
        return found

    def _folded(self, by_step: Mapping[int, set[int]]) -> dict[int, Fields]:
        return {step: summary_of([self._kept[at] for at in sorted(by_step[step])]) for step in sorted(by_step)}

    def _decided(self, call: Call, smooth: list[Tensor]) -> frozenset[int]:
        if is_sampled(call):
            own = self.values.of(odds := odds_of(call)).detach()
            own = own / own.sum(-1, keepdim=True) if call.operator.name == "multinomial" else own
            return self._keep(odds, own) if has_memory(odds) else _NONE
        if call.operator.name in COMPARISONS:
            return self._by_its_margin(call)
        if call.operator.name in ("eq", "ne"):  # scores meet their own maximum. Else it looks for NaN, masks or zeros
            scores = max(smooth, key=Tensor.numel)
            is_choice = len({each.numel() for each in smooth}) > 1
            return self._keep(scores, self.values.of(scores)) if is_choice else _NONE
        axis, found = call.argument("dim"), _NONE
        for tensor in smooth[-1:] if call.operator.name == "copy" else smooth:
            own = self.values.of(tensor)
            found |= self._keep(tensor, own, -1 if axis is None else axis, self._ranker.of(call, own))
        return found

    def _by_its_margin(self, call: Call) -> frozenset[int]:
        """So that the threshold is checked too, and its side does not matter."""
        sides = [widened(self.values.of(x).detach()) if isinstance(x, Tensor) else x for x in call.args[:2]]
        scores, bound = sorted((0, 1), key=lambda side: self._size_if_smooth(call.args[side]), reverse=True)
        is_a_mask = not isinstance(sides[bound], Tensor) and not abs(sides[bound]) < -MASK
        margin = sides[scores] if is_a_mask else sides[scores] - sides[bound]
        return self._keep(call.args[scores], margin, others=call.tensors())

    def _size_if_smooth(self, value: Any) -> int:
        is_smooth = isinstance(value, Tensor) and has_memory(value) and self._is_smooth(value)
        return value.numel() if is_smooth else -1

    def _leaving(self, tensor: Tensor) -> frozenset[int]:
        if not has_memory(tensor):
            return _NONE
        if not self._is_smooth(tensor):
            return self._sources(tensor)
        found = self._keep(tensor, self.values.of(tensor))
        self._kept[-1].is_outside = True
        return found

    def _sources(self, tensor: Tensor) -> frozenset[int]:
        return self._made_of.get(tensor) or _NONE

    def _is_smooth(self, tensor: Tensor) -> bool:
        return tensor.is_floating_point() and not is_float8(tensor) and not self._sources(tensor)

    def _keep(
        self, tensor: Tensor, values: Tensor, axis: int = -1, ranks: Tensor | None = None, others: Sequence[Tensor] = ()
    ) -> frozenset[int]:
        number, firsts = len(self._kept), self._firsts.get(tensor) or {}
        self._firsts.set(tensor, firsts)
        first = firsts.setdefault(place_of(tensor), number)
        node = self._lineage.node_for([tensor, *others])
        self._kept.append(Kept(values, axis, self.progress.step, node, first, ranks))
        return frozenset([number])


def _is_printed() -> bool:
    """Whether torch is making the text of a tensor."""
    frames = itertools.islice(traceback.walk_stack(None), _NEAR)
    return any(frame.f_code.co_filename == torch._tensor_str.__file__ for frame, _ in frames)


def _steps_with_labels(outputs: Outputs) -> set[int]:
    """Those whose result holds text or labels. One integer beside tensors is a count."""
    labels, with_tensors = Counter[int](), set[int]()
    for output in (each for each in outputs if not each.is_beside):
        size = sum(tensor.numel() for tensor in tensors_of(output.fields).values())
        if is_discrete(output):
            labels[output.site.step or 0] += size or len(str(output.fields[""]))
        elif size > 1:
            with_tensors.add(output.site.step or 0)
    return {step for step, count in labels.items() if count > (step in with_tensors)}
