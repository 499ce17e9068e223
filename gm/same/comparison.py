"""`gm.assert_same`: the two sides as they are given, and then under each variation.

A variation is judged by both tests only if it moves the real results further apart than they were. Other sizes are
always judged. Each axis is cut to 1, 2, 3, just over a half and one less, and axes of equal size are cut together.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from gm.compare.outputs import Output
from gm.errors import GmError
from gm.limits import MODULE
from gm.measure.reference import is_finite
from gm.result import Diagnosis
from gm.run.blame import Unavailable
from gm.run.inputs import Inputs
from gm.run.options import Options
from gm.run.runner import NEEDS_GRAD
from gm.run.settings import setting
from gm.same import variations
from gm.same.explain import Finding, explain
from gm.same.gaps import NO_ERROR, gap_between
from gm.same.handing import Given
from gm.same.judgement import Judgement, judge
from gm.same.pair import Pair
from gm.same.side import Side
from gm.same.start import started
from gm.same.structure import is_empty, require_values
from gm.same.variations import Variation
from gm.tensors.kinds import is_inexact

_ONLY_SHAPES = "Both sides return only empty tensors, so no value was compared. Use inputs that give some."


def compare_callables(
    actual: Callable[..., Any], expected: Callable[..., Any], inputs: object, options: Options, *, sizes: bool
) -> Finding:
    given = Given.of(inputs)
    with started("expected", expected, given, options) as theirs, started("actual", actual, given, options) as own:
        require_values(theirs)
        for side in (own, theirs):
            for name, why in side.runner.kernels.stood_in.items():
                raise GmError(f"`{side.name}` cannot run its kernel {name} here: {why}")
        pair = Pair(own, theirs)
        found = judge(pair)
        if found.failure:
            return _attributed(found)
        if unchecked := _compiled_draws(pair):
            return unchecked
        for variation, varied in _failures(pair, sizes=sizes):
            return _exposed_by(variation.name, explain(varied))
        is_vacuous = is_empty(theirs) and all(each.numel() for each in theirs.runner.inputs.tensors().values())
        return dataclasses.replace(explain(found), caveats=(_ONLY_SHAPES,) * is_vacuous)


def _attributed(found: Judgement) -> Finding:
    """The first comparison has an uneven upstream gradient, and whatever new memory happens to hold."""
    if isinstance(found.failure, str):
        filled = _varied(found.pair, variations.NAN)
        if filled and is_finite(filled.actual.real) < is_finite(filled.expected.real):
            is_new = is_finite(found.pair.actual.exact)
            if is_new and (again := judge(filled)).failure:
                return _exposed_by(variations.NAN.name, explain(again))
        if all(each.site.is_backward for each in found.differences):
            even = _varied(found.pair, variations.EVEN)
            if even and not judge(even).failure:
                return _exposed_by(variations.UNEVEN, explain(found))
    return explain(found)


def _failures(pair: Pair, *, sizes: bool) -> Iterator[tuple[Variation, Judgement]]:
    """Real passes show which variations are worth judging."""
    runner, tensors = pair.actual.runner, pair.actual.runner.inputs.tensors()
    has_rows = any(is_inexact(each) and each.ndim > 1 for each in tensors.values())
    # Filling new memory, which is a part of a group, would run a compiled side eagerly.
    is_compiled = any(side.runner.reach.is_compiled for side in (pair.actual, pair.expected))
    suspects = []
    for together, parts in variations.groups(backward=runner.options.backward, has_rows=has_rows):
        if is_compiled or not _looks_alike(pair, together):
            suspects += [each for each in parts if not _looks_alike(pair, each)] + [together] * (not is_compiled)
    if runner.options.backward and not _looks_alike(pair, variations.NO_GRAD):
        suspects.append(variations.NO_GRAD)
    for variation in [*suspects, *(variations.cuts(tensors) if sizes else ())]:
        varied = _varied(pair, variation)
        is_fair = varied and (is_finite(varied.expected.real) or not is_finite(pair.expected.real))
        if varied and is_fair and (found := judge(varied)).failure:
            yield variation, found


def _varied(pair: Pair, variation: Variation) -> Pair | None:
    """None if a side refuses it."""
    inputs, expected = variation.of(pair.actual.runner.inputs), None
    try:
        expected = pair.expected.varied(variation, inputs)  # first, since it may refuse what would crash a kernel
        return Pair(pair.actual.varied(variation, inputs), expected)
    except Unavailable:
        if expected and variation.is_ordinary_use:
            _require_forward(pair.actual, variation, inputs)
        return None


def _require_forward(side: Side, variation: Variation, inputs: Inputs) -> None:
    """It may refuse two calls before one backward pass, as a CUDA graph does, and may call autograd itself."""
    try:
        side.varied(dataclasses.replace(variation, no_grad=True), inputs)
    except Unavailable as error:
        if NEEDS_GRAD not in str(error):
            raise GmError(f"`{side.name}` raised {error}\n  exposed by: {variation.name}") from error.__cause__


def _looks_alike(pair: Pair, variation: Variation) -> bool:
    """Whether the real results are about as near to each other as they were. `expected` is spared a first call."""
    inputs = variation.of(pair.actual.runner.inputs)
    try:
        expected = (
            pair.expected
            if variation.keeps_values
            else pair.expected.varied(dataclasses.replace(variation, is_second=False), inputs)
        )
        return _is_as_near(pair, pair.actual.varied(variation, inputs), expected)
    except Unavailable:
        return False


def _is_as_near(pair: Pair, actual: Side, expected: Side) -> bool:
    own, theirs = (pair.laid_out(side, side.real).by_path for side in (actual, expected))
    before, their_before = (pair.laid_out(side, side.real).by_path for side in (pair.actual, pair.expected))
    if not actual.runner.options.backward:
        own, theirs, before, their_before = map(_without_gradients, (own, theirs, before, their_before))
    if own.keys() != before.keys() or theirs.keys() != their_before.keys():
        return False
    unit = max(pair.actual.unit, pair.expected.unit)
    for path in own.keys() & theirs.keys():
        if (gap := gap_between(own[path], theirs[path])) is None:
            return False
        if gap.over(MODULE.floor(unit)) > 1:
            then = gap_between(before[path], their_before[path]) or NO_ERROR
            if gap.over(MODULE.limit(then, unit)) > 1:
                return False
    return True


def _without_gradients(outputs: dict[str, Output]) -> dict[str, Output]:
    return {path: each for path, each in outputs.items() if each.site.role != "gradient"}


def _compiled_draws(pair: Pair) -> Finding | None:
    """Portable draws run a model eagerly, so its compiled code is held to its eager code with torch's own draws."""
    side, runner = pair.actual, pair.actual.runner
    if not (runner.draws and runner.reach.is_compiled):
        return None
    with setting(runner, "draws", None):
        compiled, eager = (
            Side(side.name, runner, side.flags, runner.again(side.flags, compiled=each)) for each in (True, False)
        )
    gaps = (
        gap_between(each, eager.real.by_path[each.path]) for each in compiled.real if each.path in eager.real.by_path
    )
    if all(gap and gap.over(MODULE.floor(4 * side.unit)) <= 1 for gap in gaps):
        return None
    summary = (
        "`actual` agrees when it runs eagerly. Compiled, it gives other values, or only draws other numbers. "
        'Compile it with `options={"fallback_random": True}`, or switch its draws off.'
    )
    return Finding(Diagnosis(cause="inconclusive", where="torch.compile", summary=summary), [])


def _exposed_by(variation: str | None, found: Finding) -> Finding:
    return dataclasses.replace(found, diagnosis=msgspec.structs.replace(found.diagnosis, variation=variation))
