"""Results that would make bad goldens. Each refusal names a better remedy, and the word that waives it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from gm.compare.comparators.base import tensors_of
from gm.compare.outputs import Output, Outputs
from gm.errors import Refusal, Waiver
from gm.key import Precision
from gm.measure.trials import Trial
from gm.names import output_name
from gm.remedies import remedy
from gm.schema import Limit
from gm.tensors.blocks import parts_of
from gm.tensors.kinds import comparable, is_inexact


def refusal(word: Waiver, where: str, problem: str) -> Refusal:
    return Refusal(word, where, f"{problem} {remedy(word, where)}")


def require_finite(outputs: Outputs, allow: Collection[str], when: str = "") -> None:
    for output in () if "nonfinite" in allow else outputs:
        if not output.comparator.is_finite(output.fields):
            raise refusal("nonfinite", output.path, f"{output.name} holds NaN or infinity{when}.")


def require_stable(
    outputs: Outputs, limits: Mapping[str, Limit], trials: Sequence[Trial], allow: Collection[str]
) -> None:
    """Floating-point noise is inside the limit by construction, so what still differs is an integer or a shape."""
    for trial in () if "unstable" in allow else trials:
        for path in {**outputs.by_path, **trial.outputs.by_path}:
            output, other = outputs.by_path.get(path), trial.outputs.by_path.get(path)
            if output is None or other is None or _flipped(output, other, limits[path], trial.tipped):
                problem = f"{output_name(path)} changes its integers or its shape under the {trial.probe} probe."
                raise refusal("unstable", path, problem)


def require_informative(
    outputs: Outputs,
    limits: Mapping[str, Limit],
    precision: Precision,
    allow: Collection[str],
    sharp: Collection[str] = (),
) -> list[str]:
    """Refuse an output that checks nothing. Returns warnings for those that may stay beside informative ones.

    `sharp` are the outputs that the reference checks, however wide their own limits are.
    """
    if "vacuous" in allow:
        return []
    checked = (output for output in outputs if output.path not in sharp and output.site.role != "written")
    blind = [output for output in checked if is_blind(output, limits[output.path])]
    blind_paths = {output.path for output in blind}
    seeing = [output for output in outputs if tensors_of(output.fields) and output.path not in blind_paths]
    sees_gradients = any(output.is_beside for output in seeing)
    for output in outputs:
        if _is_empty(output):
            raise refusal("vacuous", output.path, f"{output.name} is empty, so it checks nothing.")
    if not any(tensors_of(output.fields) or output.fields.get("") not in ("null", "[]", "{}") for output in outputs):
        raise refusal("vacuous", outputs.layout.path, "The result holds no values, so it checks nothing.")
    for output in blind:
        # Some gradients are zero in exact arithmetic, as that of a key's bias in attention, and come out as noise.
        excused = sees_gradients if output.is_beside else bool(seeing) and is_zero(output)
        if not excused:
            problem = (
                "is all zeros" if is_zero(output) else f"is so noisy at {precision} that its limit would pass all zeros"
            )
            raise refusal("vacuous", output.path, f"{output.name} {problem}, so it checks nothing.")
    paths = ", ".join(output.name for output in blind[:3]) + f" and {len(blind) - 3} more" * (len(blind) > 3)
    return [f"{paths}: zero, or within the limit of zero."] if blind else []


def effective(output: Output, measured: Limit) -> Limit:
    return output.comparator.own_limit(output.fields, measured, output.tolerance) if output.tolerance else measured


def _flipped(output: Output, other: Output, limit: Limit, is_tipped: bool) -> bool:
    comparator = output.comparator
    if comparator.spec != other.comparator.spec:
        return True
    if not comparator.is_finite(output.fields) or not comparator.is_finite(other.fields):
        return any(
            found.kind == "structure" for found in comparator.differences("", other.fields, output.fields, limit)
        )
    if any(comparator.agrees(other.fields, output.fields, each) for each in (limit, effective(output, limit))):
        return False
    found = comparator.differences("", other.fields, output.fields, limit)  # a tie may move floating-point values
    return not is_tipped or any(each.failed and (each.kind == "structure" or not each.limit) for each in found)


def is_blind(output: Output, measured: Limit) -> bool:
    if not any(map(is_inexact, output.fields.values())):
        return False
    return output.comparator.agrees(output.comparator.blank(output.fields), output.fields, effective(output, measured))


def _is_empty(output: Output) -> bool:
    tensors = tensors_of(output.fields).values()
    return bool(tensors) and all(tensor.numel() == 0 for tensor in tensors)


def is_zero(output: Output) -> bool:
    """Of an output with floats, only those count, and not its mask."""
    tensors = list(tensors_of(output.fields).values())
    parts = (part for tensor in [*filter(is_inexact, tensors)] or tensors for part in parts_of(tensor))
    return not any(bool(comparable(part).ne(0).any()) for part in parts)
