"""Refusing a model whose passes differ by more than rounding, although gm has rewound all that it can reach.

Such a difference would be measured as noise, and multiplied into a limit that passes anything. The order of a GPU's
atomic sums is noise, and is told apart by float64: there it all but vanishes, and a hidden draw or counter does not.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence

import torch

from gm.compare.bounds import DEFAULT_SHARE
from gm.compare.comparators.base import tensors_of
from gm.compare.comparators.pixels import Pixels, least_share
from gm.compare.kernel import errors
from gm.compare.magnitudes import mask_threshold
from gm.compare.outputs import Outputs
from gm.compare.slices import largest_below
from gm.environment.flags import Flags
from gm.errors import Refusal
from gm.judge.passes import Passes
from gm.key import Precision
from gm.names import output_name
from gm.run.blame import Unavailable
from gm.run.decisions import Replay
from gm.run.float64 import Float64
from gm.run.runner import Runner
from gm.tensors.blocks import blocks
from gm.tensors.kinds import is_inexact

_LAST_BITS = 2.0**-19  # of the largest value: 16 roundings of float32, which no limit is below
_SHRINKS = 1e-3  # float64 shrinks rounding noise by 2e-9, and anything else not at all
_TRIES = 8  # a draw that changes one pass in three shows in 24 of 25 models

Gaps = dict[str, float]  # by path: the largest difference, as a share of the largest value


def require_repeatable(
    passes: Passes, flags: Flags, outputs: Outputs, repeats: Sequence[Outputs], rounding: Precision
) -> None:
    """`repeats` were made just as `outputs` was. `rounding` is the coarsest that the pass has."""
    gaps = _joined([_gaps(outputs, repeat) for repeat in repeats])
    if not gaps:
        return
    runner = passes.runner
    one, two = (repeated(passes, flags) for _ in "12")
    first, second, later = _gaps(outputs, one), _gaps(outputs, two), _gaps(one, two)
    gaps = _joined([gaps, first, second])
    exact = _in_float64(passes.float64(flags), 1 if first and second and later else 2)  # it differs each time
    for path, gap in gaps.items():
        if exact is not None and exact.get(path, 0.0) > _SHRINKS * gap:
            raise _refusal(runner, path, gap)
        if (exact is None or not later) and first.get(path, later.get(path, 0.0)) > DEFAULT_SHARE[rounding]:
            raise _refusal(runner, path, gap)


def is_beyond_rounding(outputs: Outputs, other: Outputs, rounding: Precision) -> bool:
    return any(gap > DEFAULT_SHARE[rounding] for gap in _gaps(outputs, other).values())


def first_unlike(passes: Passes, flags: Flags, outputs: Outputs) -> list[Outputs]:
    """The first of some more repeats that differs, if any does."""
    repeats = (repeated(passes, flags) for _ in range(_TRIES))
    return list(itertools.islice((each for each in repeats if _gaps(outputs, each)), 1))


def repeated(passes: Passes, flags: Flags) -> Outputs:
    """The checked pass once more. Compiled code is left out, since its error is no noise."""
    try:
        return passes.runner.again(flags, device=passes.device)
    except Unavailable as error:
        problem = f"The model ran once, and a second pass from the same state raised {error}."
        raise Refusal(None, "output", f"{problem} {_reason(passes.runner)}") from error


def _in_float64(float64: Float64, count: int) -> Gaps | None:
    with contextlib.suppress(Unavailable):
        run = float64.run()
        if not run.in_float32 and not run.unseen:
            return _joined([_gaps(run.outputs, float64.again([Replay(run.decisions.taken)])) for _ in range(count)])
    return None


def _gaps(first: Outputs, second: Outputs) -> Gaps:
    """Of the floating-point outputs that differ by more than their last bits. Integers that flip are `unstable`."""
    return _joined([{path: gap} for path, gap in _each_gap(first, second) if gap > _LAST_BITS])


def _each_gap(first: Outputs, second: Outputs) -> Iterator[tuple[str, float]]:
    of_gradients = functools.cache(lambda: _largest_gradient(first))
    for output in first:
        other = second.by_path.get(output.path)
        if other is None or other.fields.keys() != output.fields.keys():
            continue
        theirs = tensors_of(output.comparator.lined_up(other.fields, output.fields))
        for field, own in tensors_of(output.fields).items():
            if isinstance(output.comparator, Pixels) and not field and theirs[field].shape == own.shape:
                moved = float(errors(theirs[field], own).mean())  # in levels: what the values moved by, unrounded
                yield output.path, moved / 255 if moved > least_share(own) else 0.0
            is_paired = is_inexact(own) and own.numel() and field in theirs and theirs[field].shape == own.shape
            if is_paired and (gap := _largest_error(theirs[field], own)):
                yield output.path, gap / max(gap, of_gradients() if output.is_beside else _largest(own))


def _largest_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return max(float(errors(actual[at], expected[at]).nan_to_num(0.0, 0.0).max()) for at in blocks(expected.shape))


def _largest_gradient(outputs: Outputs) -> float:
    """A gradient that is zero in exact arithmetic is all noise, so each is set against the largest of them."""
    return max(_largest(t) for each in outputs if each.is_beside for t in tensors_of(each.fields).values())


def _largest(tensor: torch.Tensor) -> float:
    return largest_below(tensor, mask_threshold(tensor))


def _joined(found: Sequence[Gaps]) -> Gaps:
    joined: Gaps = {}
    for path, gap in (item for gaps in found for item in gaps.items()):
        joined[path] = max(gap, joined.get(path, 0.0))
    return joined


def _refusal(runner: Runner, path: str, gap: float) -> Refusal:
    problem = (
        f"Two passes from the same state differ in {output_name(path)} by {gap:.1g} of its size, which is no rounding."
    )
    return Refusal(None, path, f"{problem} {_reason(runner)}")


def _reason(runner: Runner) -> str:
    if iterators := runner.reach.iterators:
        return f"gm cannot rewind the iterator `{iterators[0]}`. Make it inside the callable, or use a list."
    return runner.unrewound
