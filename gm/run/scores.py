"""The values behind a discrete result. A small fault rarely changes an argmax, so what it chose by is checked too."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gm.compare.comparators.base import tensors_of
from gm.compare.outputs import Output, Outputs
from gm.run.decisions import is_sampled, kind_of
from gm.run.operators import Call, Operator
from gm.run.steps.progress import Follower
from gm.run.stream import Proceed
from gm.run.trace.prints import StepOutputs
from gm.tensors.batches import Batches
from gm.tensors.blocks import some_of
from gm.tensors.fingerprint import fingerprint_each, plain_values
from gm.tensors.kinds import has_memory, is_float8, is_inexact, widened
from gm.tensors.masks import mask_levels
from gm.tensors.storages import ByStorage
from gm.tensors.tree import descend, tensors_in

_KEPT = 256  # values of one decision, evenly spread: 1 kB
_LOOKED_AT = 64  # elements, to see whether floating-point values are whole numbers
_NONE = frozenset[int]()


def is_discrete(output: Output) -> bool:
    """Integers, text, float8 and whole numbers. Other comparators keep scores of their own."""
    if output.is_beside or output.comparator.kind not in ("elementwise", "unordered", "masked"):
        return False
    tensors = tensors_of(output.fields).values()
    return all(map(_holds_steps, tensors)) if tensors else str(output.fields.get("")).startswith('"')


def are_all_discrete(outputs: Outputs) -> bool:
    given = [is_discrete(each) for each in outputs if not each.is_beside and each.fields != {"": "null"}]
    return bool(given) and all(given)


def _steps_picked_outside(outputs: Outputs) -> set[int]:
    """Those with text or labels that Python or NumPy may have picked. One integer beside tensors is a count."""
    kinds = {node.path: node.kind for node in descend(outputs.layout)}
    picked, with_tensors = Counter[int](), set[int]()
    for output in (each for each in outputs if not each.is_beside):
        size = sum(tensor.numel() for tensor in tensors_of(output.fields).values())
        if not is_discrete(output):
            with_tensors |= {output.site.step or 0} if size > 1 else set()
        elif kinds.get(output.path) != "tensor":
            picked[output.site.step or 0] += size or len(str(output.fields[""]))
    return {step for step, count in picked.items() if count > (step in with_tensors)}


@dataclass
class _Reached:
    """The decisions that may be behind one step's result."""

    as_tensors: set[int] = field(default_factory=set)
    escaped: set[int] = field(default_factory=set)  # to Python or NumPy, which may make anything of them
    logged: set[int] = field(default_factory=set)  # as single floats or booleans, which are mostly for logs and asserts


class Scores(Follower):
    """Follows each decision into the tensors that are made of it alone, and keeps those that reach the result."""

    def __init__(self, *, takes_prints: bool = False) -> None:
        """Scores are the winners, or a sample. With `takes_prints`, each whole tensor gets a fingerprint too."""
        self._scores: list[Tensor] = []
        self._prints = Batches(_unmasked_prints) if takes_prints else None
        self._made_of = ByStorage[frozenset[int]]()
        self._now, self._reached = _Reached(), dict[int, _Reached]()  # by step

    def wants(self, operator: Operator) -> bool:
        return operator.kind not in ("view", "blank") and not operator.is_backward

    def operator(self, call: Call, proceed: Proceed) -> Any:
        if not self.wants(operator := call.operator):
            return proceed(call)
        if operator.name == "_local_scalar_dense":
            is_logged = call.args[0].is_floating_point() or call.args[0].dtype == torch.bool
            (self._now.logged if is_logged else self._now.escaped).update(self._leaving(call.args[0]))
        kind, sources = kind_of(call), _NONE
        for tensor in call.tensors() if self._made_of else ():
            if has_memory(tensor) and (own := self._made_of.get(tensor)):
                sources |= own
        if not (sources or kind):  # and so nothing that it writes into is made of decisions
            return proceed(call)
        given = [each for each in call.tensors() if has_memory(each)]
        smooth = [each for each in given if self._is_smooth(each)]
        decides = kind and smooth and not is_sampled(call) and operator.name not in ("eq", "ne")
        if decides and kind != "selection":
            whole = smooth[-1] if operator.name == "copy" else smooth[0]
            sources |= {self._keep(whole, self._deciding(call, whole))}
        result = proceed(call)
        if decides and kind == "selection":
            sources |= {self._keep(smooth[0], self.values.of(result[0]))}
        for tensor in filter(has_memory, (*tensors_in(result), *call.written())):
            if sources and (kind == "step" or not smooth or not is_inexact(tensor)):
                self._made_of.set(tensor, sources)
            elif self._made_of:
                self._made_of.discard(tensor)
        return result

    def escape(self, tensor: Tensor, module: str | None, *, is_copy: bool) -> Tensor:
        self._now.escaped |= self._leaving(tensor)
        return tensor

    def step_ends(self, value: Any) -> None:
        self._now.as_tensors.update(*map(self._sources, filter(has_memory, tensors_in(value))))
        self._reached[self.progress.step], self._now = self._now, _Reached()

    def result(self, value: Any) -> None:
        if not self._reached:
            self.step_ends(value)

    def added_to(self, outputs: Outputs) -> Outputs:
        scores = {
            step: torch.cat([self._scores[at].cpu() for at in numbers]).nan_to_num(0, 0, 0)
            for step, numbers in self._chosen(outputs).items()
        }
        return outputs.with_beside("scores", scores)

    def prints(self, outputs: Outputs) -> Tensor:
        """A row for each decision that has scores. There must be one."""
        assert self._prints is not None
        return self._prints.fetch()[sorted(set().union(*self._chosen(outputs).values()))].float()

    def _chosen(self, outputs: Outputs) -> dict[int, list[int]]:
        """By step. What has escaped counts only where a result may be made of it, and never in training."""
        trains = isinstance(outputs, StepOutputs) and outputs.prints.has_gradients
        picked = _steps_picked_outside(outputs) if any(own.escaped for own in self._reached.values()) else set()
        is_unchecked, found = are_all_discrete(outputs), {}
        for step, own in self._reached.items():
            escaped = own.escaped | own.logged if is_unchecked else own.escaped if step in picked else set()
            if numbers := own.as_tensors or (set() if trains else escaped):
                found[step] = sorted(numbers)
        return found

    def _leaving(self, tensor: Tensor) -> frozenset[int]:
        if not has_memory(tensor):
            return _NONE
        if self._is_smooth(tensor):
            return frozenset([self._keep(tensor, self.values.of(tensor))])
        return self._sources(tensor)

    def _sources(self, tensor: Tensor) -> frozenset[int]:
        return self._made_of.get(tensor) or _NONE

    def _is_smooth(self, tensor: Tensor) -> bool:
        return tensor.is_floating_point() and not is_float8(tensor) and not self._sources(tensor)

    def _deciding(self, call: Call, tensor: Tensor) -> Tensor:
        """Of an argmax only the winners count, as of a selection."""
        values, name = self.values.of(tensor).detach(), call.operator.name
        if name not in ("argmax", "argmin") or not values.numel():
            return values
        axis = call.argument("dim")
        return (values.amax if name == "argmax" else values.amin)(() if axis is None else axis)

    def _keep(self, whole: Tensor, values: Tensor) -> int:
        if self._prints is not None:
            self._prints.add([plain_values(whole)])
        self._scores.append(widened(some_of(values, _KEPT)[: 2 * _KEPT]).clone())
        return len(self._scores) - 1


def _unmasked_prints(tensors: Tensor) -> Tensor:
    flat = tensors.reshape(len(tensors), tensors[0].numel())
    return fingerprint_each(flat.masked_fill(flat <= mask_levels(flat)[:, None].to(flat), 0))


def _holds_steps(tensor: Tensor) -> bool:
    if not is_inexact(tensor) or is_float8(tensor):
        return True
    return not tensor.is_complex() and not some_of(tensor, _LOOKED_AT).double().frac().any()
