"""Finding the tensors that a result was decided by. Each is kept whole, so it does not matter what decides by it.

`(scores)` are behind the result's own labels, tokens and masks. `(picks)` are behind any other decision, if they come
from a product that nothing else shows: one whose only way to the result is through an index, a gate or a quantiser.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gm.compare.comparators.base import Fields, tensors_of
from gm.compare.comparators.choices import Choices
from gm.compare.comparators.detections import Detections
from gm.compare.comparators.folded import Folded, fields_of
from gm.compare.comparators.pixels import Pixels
from gm.compare.discrete import are_all_discrete, holds_steps, is_discrete
from gm.compare.outputs import Outputs
from gm.run.decisions import is_sampled, kind_of
from gm.run.draws.odds import odds_of
from gm.run.operators import Call, Operator
from gm.run.scores.lineage import Lineage, place_of
from gm.run.steps.progress import Follower
from gm.run.stream import Proceed
from gm.run.trace.prints import StepOutputs
from gm.tensors.folds import Fold, joined
from gm.tensors.kinds import has_memory, is_float8, is_inexact
from gm.tensors.storages import ByStorage
from gm.tensors.tree import tensors_in

_NONE = frozenset[int]()


class _Kept(NamedTuple):
    """What one decision was made by."""

    fold: Fold
    step: int
    node: int | None  # in the lineage
    first: int  # the number of the first that was taken from the same place in the same memory


@dataclass
class _Reached:
    """The decisions that may be behind one step's result."""

    as_tensors: set[int] = field(default_factory=set)
    escaped: set[int] = field(default_factory=set)  # to Python or NumPy, which may make anything of them
    logged: set[int] = field(default_factory=set)  # as single floats or booleans, which are mostly for logs and asserts


class Scores(Follower):
    """Follows each decision into the tensors that are made of it alone, and each product into all others."""

    def __init__(self) -> None:
        self._kept: list[_Kept] = []
        self._made_of = ByStorage[frozenset[int]]()
        self._firsts = ByStorage[dict[object, int]]()
        self._lineage, self._shown = Lineage(), set[int | None]()  # the nodes of the results
        self._trains = False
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
        kind, sources, given = kind_of(call), _NONE, list(filter(has_memory, call.tensors()))
        for own in filter(None, map(self._made_of.get, given)) if self._made_of else ():
            sources |= own
        smooth = list(filter(self._is_smooth, given)) if sources or kind else given
        if kind and smooth and operator.name not in ("eq", "ne"):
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
        if follow and not self._trains:
            self._lineage.note(call, given, follow)
        return result

    def escape(self, tensor: Tensor, module: str | None, *, is_copy: bool) -> Tensor:
        self._now.escaped |= self._leaving(tensor)
        return tensor

    def backward_ends(self, gradients: Mapping[str, Tensor]) -> None:
        self._trains = self._trains or bool(gradients)

    def step_ends(self, value: Any) -> None:
        tensors = list(filter(has_memory, tensors_in(value)))
        self._now.as_tensors.update(*map(self._sources, tensors))
        self._shown.update(map(self._lineage.node_of, tensors))
        self._reached[self.progress.step], self._now = self._now, _Reached()

    def result(self, value: Any) -> None:
        if not self._reached:
            self.step_ends(value)

    def added_to(self, outputs: Outputs) -> Outputs:
        """Gradients show all products. So do an image's levels, and the thousands of close calls behind detections."""
        trains = isinstance(outputs, StepOutputs) and outputs.prints.has_gradients
        has_own = any(isinstance(each.comparator, Choices) for each in outputs) and not any(map(is_discrete, outputs))
        scores = {} if has_own else self._behind_labels(outputs, trains)
        is_shown = trains or any(isinstance(each.comparator, (Detections, Pixels)) for each in outputs)
        picks = {} if is_shown else self._behind_the_rest(set().union(*scores.values()))
        outputs = outputs.with_beside("scores", self._folded(scores), Folded())
        return outputs.with_beside("picks", self._folded(picks), Folded())

    def _behind_labels(self, outputs: Outputs, trains: bool) -> dict[int, set[int]]:
        """By step. What has escaped counts only where a result may be made of it, and never in training."""
        labelled = _steps_with_labels(outputs) if any(own.escaped for own in self._reached.values()) else set()
        is_unchecked, found = are_all_discrete(outputs), {}
        for step, own in self._reached.items():
            escaped = own.escaped or own.logged if is_unchecked else own.escaped if step in labelled else set()
            if numbers := own.as_tensors or (set() if trains else escaped):
                found[step] = numbers
        return found

    def _behind_the_rest(self, scores: set[int]) -> dict[int, set[int]]:
        """Of the tensors that would show a product, the first is taken, which is the nearest to it."""
        seen, found = set[int](), defaultdict(set)
        self._lineage.adds_a_product([*self._shown, *(self._kept[at].node for at in scores)], seen)
        for at, each in enumerate(self._kept):
            is_new = each.step in self._reached and self._lineage.adds_a_product([each.node], seen)
            if is_new and not holds_steps(each.fold.sums):
                found[each.step].add(at)
        return found

    def _folded(self, by_step: Mapping[int, set[int]]) -> dict[int, Fields]:
        return {step: fields_of(joined(self._once_each(sorted(numbers)))) for step, numbers in by_step.items()}

    def _once_each(self, numbers: Iterable[int]) -> Iterable[Fold]:
        """A kernel that is no operator may have written into a tensor between two decisions."""
        last: dict[int, Fold] = {}
        for each in (self._kept[at] for at in numbers):
            fold, before = each.fold.fetched(), last.get(each.first)
            if before is None or not torch.equal(fold.sums, before.sums):
                last[each.first] = fold
                yield fold

    def _decided(self, call: Call, smooth: list[Tensor]) -> frozenset[int]:
        """A bound or a scale beside the scores is left out, unless the model has computed it."""
        if not is_sampled(call):
            given = smooth[-1:] if call.operator.name == "copy" else sorted(smooth, key=Tensor.numel, reverse=True)
            computed = [each for each in given if self._lineage.node_of(each) is not None]
            return _NONE.union(*map(self._leaving, computed or given[:1]))
        if not has_memory(odds := odds_of(call)):
            return _NONE
        own = self.values.of(odds).detach()
        return self._keep(odds, own / own.sum(-1, keepdim=True) if call.operator.name == "multinomial" else own)

    def _leaving(self, tensor: Tensor) -> frozenset[int]:
        if not has_memory(tensor):
            return _NONE
        return self._keep(tensor, self.values.of(tensor)) if self._is_smooth(tensor) else self._sources(tensor)

    def _sources(self, tensor: Tensor) -> frozenset[int]:
        return self._made_of.get(tensor) or _NONE

    def _is_smooth(self, tensor: Tensor) -> bool:
        return tensor.is_floating_point() and not is_float8(tensor) and not self._sources(tensor)

    def _keep(self, tensor: Tensor, values: Tensor) -> frozenset[int]:
        number, firsts = len(self._kept), self._firsts.get(tensor) or {}
        self._firsts.set(tensor, firsts)
        first = firsts.setdefault(place_of(tensor), number)
        self._kept.append(_Kept(Fold.of(values), self.progress.step, self._lineage.node_of(tensor), first))
        return frozenset([number])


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
