"""The forms that compare a model with itself: run in pieces, and run whole. They need no golden."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections import Counter, defaultdict
from typing import Any

import msgspec
import torch
from torch import Tensor

from gm.environment.flags import Flags
from gm.errors import GmError, UsageError
from gm.forms.engine import Engine
from gm.forms.pieces import Cursor, Piece, Program, Split
from gm.result import Diagnosis
from gm.run.blame import Unavailable
from gm.run.model_parts import ModelParts
from gm.run.options import Options
from gm.run.stream import Crossing, Interceptor
from gm.run.trace.flow import Flow
from gm.run.trace.recorder import tensors_at
from gm.same.explain import Finding, explain, with_places
from gm.same.handing import Given
from gm.same.judgement import Judgement, judge
from gm.same.pair import Pair
from gm.same.places import ancestors, first_unvouched, roots_of
from gm.same.start import started
from gm.same.structure import Unlike, require_values
from gm.tensors.kinds import has_memory, is_inexact, widened
from gm.tensors.masks import MASK

_NOISE = 1e-9  # of a tensor's size: far more than float64 gives, where both passes have the same weights
_DIFFERS = 1e3  # noises: about the limit of a result

_Moment = tuple[str, bool, int]  # a module, whether it is left, and the number of its call


def check_itself(form: str, model: Program, inputs: object, device: torch.device, flags: Flags) -> Finding:
    """The model and the inputs are on `device`."""
    splits, given, parts = Engine.of(form).splits, Given.of(inputs), ModelParts.of(model, inputs)
    assert splits is not None
    passed, caveats = list[Finding](), list[str]()
    for split in splits(model, inputs):
        try:
            found = _compared(split, given, parts, flags)
        except GmError as error:
            if split.variation is None or isinstance(error, UsageError):
                raise
            caveats.append(f"The form `{form}` left out {split.variation}, which the model refuses: {error}")
            continue
        if found.diagnosis.cause:
            return found
        passed.append(found)
        caveats += split.caveats
    return dataclasses.replace(max(passed, key=lambda each: each.sees or 0), caveats=tuple(caveats))


def _compared(split: Split, given: Given, parts: ModelParts, flags: Flags) -> Finding:
    with (
        started("the model", split.whole, given, Options(), flags, parts) as whole,
        started("the form", split.in_pieces, given, Options(), flags, parts) as in_pieces,
    ):
        require_values(whole)
        found = judge(Pair(in_pieces, whole))
        if found.failure == "function":
            words = f"The model gives other results {split.words}, also with rounding taken out."
            finding = Finding(_placed(Diagnosis(cause="form", summary=words), found, split.cursor), found.differences)
        elif isinstance(found.failure, Unlike) and found.failure.cause == "structure":
            words = f"The model returns {found.failure.where} in another shape {split.words}."
            finding = Finding(Diagnosis(cause="form", where=found.failure.where, summary=words), [])
        else:
            finding = explain(found)
    if (cause := finding.diagnosis.cause) is None:
        return finding
    cause = "inconclusive" if cause == "inconclusive" else "form"
    diagnosis = msgspec.structs.replace(finding.diagnosis, cause=cause, phase=None, variation=split.variation)
    return dataclasses.replace(finding, diagnosis=diagnosis)


def _placed(diagnosis: Diagnosis, found: Judgement, cursor: Cursor) -> Diagnosis:
    """A piece has only some of a tensor's values, so it is set against those where it enters or leaves a module."""
    own, theirs = found.pair.actual, found.pair.expected
    flow, whole = Flow(own.runner), _Whole()
    pieces = _Pieces(whole, flow, cursor)
    with contextlib.suppress(Unavailable):
        theirs.float64.again([whole])
        own.float64.again([flow, pieces])
    # A later piece must not vouch for an earlier one: a window may have moved past what was wrong.
    roots = roots_of(flow, found.differences)
    reached = set(ancestors(flow.nodes, roots))
    lasts = (max(reached.intersection(each), default=None) for each in pieces.measured.values())
    roots = [at for at in lasts if at is not None and pieces.ratios[at] > _DIFFERS][:1] or roots
    nodes = flow.nodes[: max(roots, default=-1) + 1]
    place = first_unvouched(nodes, [pieces.ratios.get(at, math.inf) for at in range(len(nodes))], roots)
    return with_places(diagnosis, [place, None], own.runner.parts, theirs.runner.parts)


class _AtModules(Interceptor):
    def __init__(self) -> None:
        self._calls = Counter[tuple[str, bool]]()

    def _at(self, crossing: Crossing, value: Any) -> tuple[_Moment, list[Tensor]]:
        self._calls[name := (crossing.name, crossing.leaving)] += 1
        tensors = tensors_at(value, lambda each: is_inexact(each) and has_memory(each), leaving=crossing.leaving)
        return (*name, self._calls[name]), tensors


class _Whole(_AtModules):
    def __init__(self) -> None:
        super().__init__()
        self.kept: dict[_Moment, list[Tensor]] = {}

    def module(self, crossing: Crossing, value: Any) -> Any:
        moment, tensors = self._at(crossing, value)
        self.kept[moment] = [widened(self.values.of(each)).detach().to("cpu", copy=True) for each in tensors]
        return value


class _Pieces(_AtModules):
    def __init__(self, whole: _Whole, flow: Flow, cursor: Cursor) -> None:
        super().__init__()
        self._whole, self._flow, self._cursor = whole, flow, cursor
        self._piece: Piece | None = None
        self.ratios: dict[int, float] = {}  # by node: how far it is from its part of the whole, in noises
        self.measured: dict[int, set[int]] = defaultdict(set)  # those nodes, by piece

    def module(self, crossing: Crossing, value: Any) -> Any:
        if (piece := self._cursor.piece) is None:
            return value
        if piece is not self._piece:
            self._piece, self._calls = piece, Counter()
        moment, tensors = self._at(crossing, value)
        for tensor, whole in zip(tensors, self._whole.kept.get(moment, ()), strict=False):
            node, part = self._flow.node_of(tensor), piece.part_of(whole, tensor.shape)
            if node is None or part is None or not part.real.frac().any() or part.real.min() < MASK:
                continue  # masks need not be alike
            own = widened(self.values.of(tensor)).detach().cpu()
            ratio = float(((own - part).norm() / part.norm()).nan_to_num(1.0)) / _NOISE
            if ratio > _DIFFERS or self._flow.nodes[node].count <= tensor.numel():  # a slice vouches for no more
                self.ratios[node] = min(ratio, self.ratios.get(node, math.inf))
                self.measured[id(piece)].add(node)
        return value
