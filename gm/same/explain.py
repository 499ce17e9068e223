"""A judgement in words, with its cause and its places."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import torch
from torch import Tensor

from gm.compare.comparators.base import tensors_of
from gm.diagnosis.accuracy import finding_of
from gm.judge.operators import unsound_operators
from gm.limits import FLOAT32_UNIT, TAPPED
from gm.result import Diagnosis, Difference
from gm.run.blame import Unavailable
from gm.run.model_parts import ModelParts
from gm.run.trace.flow import HIDDEN
from gm.same.constants import unshared
from gm.same.gaps import gap_between
from gm.same.judgement import Judgement, judge
from gm.same.pair import Pair
from gm.same.places import Place, losing, parting
from gm.same.side import Side
from gm.same.structure import Unlike
from gm.schema import Cause
from gm.tensors.kinds import comparable, widened
from gm.tensors.moments import gaps, moments_of

_OTHER_WEIGHTS = 1e-6  # of their averages: more than the last bits of float32
_SAME_ELEMENT = 1e-6  # of its size, for the same reason


@dataclass(frozen=True)
class Finding:
    diagnosis: Diagnosis
    differences: list[Difference]
    sees: float | None = None
    caveats: tuple[str, ...] = ()


def explain(found: Judgement) -> Finding:
    pair, differences = found.pair, found.differences
    if found.failure is None:
        seen = f" A change of {found.sees:.2g} of a result's size would have failed." if found.sees else ""
        return Finding(Diagnosis(cause=None, summary=f"Both sides agree.{seen}"), [], found.sees)
    phase = differences[0].site.phase if differences else "forward"
    if isinstance(unlike := found.failure, Unlike):
        return Finding(
            Diagnosis(cause=unlike.cause, where=unlike.where, summary=unlike.summary, phase=phase), differences
        )
    assert found.references is not None
    first = [each for each in differences if each.site.phase == phase]
    if found.failure == "rounding" and (unsound := _unsound(pair)):
        return Finding(msgspec.structs.replace(unsound, phase=phase), first)
    if found.failure == "rounding":
        places = losing(found.references, first)
        cause: Cause = "precision"
        summary = "Both compute the same, but `actual` rounds far worse. Look for a cast, or a sum in too few bits."
    else:
        has_sight = "none" not in (pair.actual.sight, pair.expected.sight)
        places = parting(found.references, first) if has_sight else [None, None]
        cause, summary = _of_values(found, places)
    opening = "The results agree, and the gradients do not. " * (phase == "backward")
    diagnosis = Diagnosis(cause=cause, summary=opening + summary, phase=phase)
    return Finding(with_places(diagnosis, places, pair.actual.runner.parts, pair.expected.runner.parts), first)


def with_places(found: Diagnosis, places: Sequence[Place | None], own: ModelParts, other: ModelParts) -> Diagnosis:
    (mine, theirs), changed = places, functools.partial(msgspec.structs.replace)
    if mine:
        module, where = own.modules().get(mine.node.module or ""), own.label(mine.node.module)
        kind = type(module).__name__ if where and module is not None else None
        found = changed(found, phase="backward") if mine.node.is_backward else found
        found = changed(found, where=where, module=where, module_class=kind, source=mine.node.source)
    if mine and mine.agreed:
        found = changed(found, agreed_where=own.label(mine.agreed.module), agreed_source=mine.agreed.source)
    elif mine and not mine.is_vouched_for:
        found = changed(found, agreed_where="the inputs")
    if theirs:
        found = changed(found, expected_where=other.label(theirs.node.module), expected_source=theirs.node.source)
    return found


def _of_values(found: Judgement, places: Sequence[Place | None]) -> tuple[Cause, str]:
    pair, (own, theirs) = found.pair, places
    if found.failure == "tolerance":
        return "model", "They are further apart than your `tolerance`."
    if own and own.is_vouched_for and _is_reordered(found):
        return "model", "Both have the same values, in another order. Look for a transposition or a reshape."
    if own and theirs and (name := _other_weight(pair.actual, own, pair.expected, theirs)):
        return "weights", f"They first differ where `actual` reads {name}, whose values `expected` does not have."
    if found.failure == "function":
        kernel = " The first to differ is a kernel that is no operator." * bool(own and own.node.operator == HIDDEN)
        return "model", f"With rounding taken out, they compute different things.{kernel}{_of_16_bits(found)}"
    blind = next((side for side in (pair.actual, pair.expected) if side.sight == "none"), None)
    hints = [f"gm cannot look into `{blind.name}`, so it names no place." if blind else ""]
    if pair.probed and pair.probed.float64.run().decisions.can_move_values and pair.actual.unit > FLOAT32_UNIT:
        hints.append("Rounding may have tipped a decision, such as a top-k. A comparison in float32 would tell.")
    return "model", " ".join(["They differ by more than rounding in their dtypes explains.", *filter(None, hints)])


def _is_reordered(found: Judgement) -> bool:
    """Whether the first result that differs has the other side's elements. A place sees no label, number or mask."""
    assert found.references is not None
    path, sides = found.differences[0].path, found.pair.together(*(each.outputs for each in found.references))
    if not all(path in side.by_path for side in sides):
        return False
    own, theirs = ([_sorted(each) for each in tensors_of(side.by_path[path].fields).values()] for side in sides)
    return len(own) == len(theirs) > 0 and all(
        first.shape == second.shape and torch.allclose(first, second, _SAME_ELEMENT, equal_nan=True)
        for first, second in zip(own, theirs, strict=True)
    )


def _sorted(tensor: Tensor) -> Tensor:
    values = widened(comparable(tensor)).cpu().resolve_conj()
    return (torch.view_as_real(values) if values.is_complex() else values).flatten().sort().values


def _of_16_bits(found: Judgement) -> str:
    """A hint, if the real results are as near as rounding allows and a side stores values that only it has rounded."""
    pair = found.pair
    own, theirs = (pair.laid_out(side, side.real).by_path for side in (pair.actual, pair.expected))
    unit, path = max(pair.actual.unit, pair.expected.unit), found.differences[0].path
    gap = gap_between(own[path], theirs[path]) if path in own and path in theirs else None
    if unit == FLOAT32_UNIT or gap is None or not 0 < gap.rms < TAPPED.floor(unit):
        return ""
    for side, other in ((pair.actual, pair.expected), (pair.expected, pair.actual)):
        alone = set(map(id, unshared(side, other)))
        if name := next((name for name, each in side.runner.parts.state().items() if id(each) in alone), None):
            return f" If {name} or another 16-bit tensor was merged from others and rounded, compare float32 copies."
    return ""


def _other_weight(side: Side, place: Place, other: Side, their_place: Place) -> str | None:
    """One of as many elements as a weight at the other place, with values that no tensor over there has."""
    own, theirs = side.runner.parts.state(), other.runner.parts.state()
    counts = {theirs[name].numel() for name in their_place.node.weights}
    for name in (name for name in place.node.weights if own[name].numel() in counts and own[name].numel()):
        weight = own[name].detach()
        alike = (each.detach() for each in theirs.values() if each.numel() == weight.numel())
        dtype_of = functools.partial(min, weight, key=lambda each: each.element_size())
        apart = (gaps(*(moments_of(t.to(dtype_of(each).dtype)).averages for t in (weight, each))) for each in alike)
        if min(apart) > _OTHER_WEIGHTS:
            return name
    return None


def _unsound(pair: Pair) -> Diagnosis | None:
    """What is wrong although the code is right: the compiler, or one of torch's kernels."""
    side = pair.actual
    with contextlib.suppress(Unavailable):
        if side.runner.reach.is_compiled:
            eager = Side(side.name, side.runner, side.flags, side.runner.again(side.flags))
            if judge(Pair(eager, pair.expected)).failure is None:
                summary = "`actual` agrees when it runs eagerly, and not when it is compiled."
                return Diagnosis(cause="backend", where="torch.compile", summary=summary)
        for fault in unsound_operators(side.runner, side.flags)[:1]:
            found = finding_of(side.runner, fault)
            return Diagnosis(cause=found.cause, where=found.where, summary=found.summary, operator=found.operator)
    return None
