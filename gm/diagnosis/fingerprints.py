"""`weights` and `inputs`: stored fingerprints differ by more than last-bit noise."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from gm.diagnosis.investigation import Explanation, Investigation
from gm.diagnosis.localise import locate_in
from gm.key import changes as changed
from gm.measure.golden import inputs_of, other_inputs_of, weights_of
from gm.result import Experiment
from gm.schema import Cause
from gm.tensors.fingerprint import change, fingerprints, is_noise
from gm.tensors.kinds import dtype_name

_SAME_SQUARES = 1e-6  # of a sum of squared norms, each stored in float32
_NEAR = 1e-3  # twice the most that noise moves a norm, so that few pairs of fingerprints need a closer look


def dtypes(investigation: Investigation) -> Explanation | None:
    """A cast weight or input comes before all else, since it also changes the result's dtype."""
    record, runner = investigation.golden.record, investigation.runner
    runner.rewind()
    groups: list[tuple[Cause, Mapping[str, object], Sequence[str]]] = [
        ("weights", weights_of(runner), record.weights),
        ("inputs", inputs_of(runner), record.inputs),
    ]
    for cause, values, stored in () if "dtypes" in record.lacks else groups:
        now = {name: dtype_name(value) for name, value in values.items() if isinstance(value, Tensor)}
        cast = [name for name in stored if name in now and now[name] != record.dtypes.get(name, "float32")]
        if cast:
            name, others = cast[0], f", and {len(cast) - 1} more differ" if len(cast) > 1 else ""
            was = f"{name} is {now[name]}, and was {record.dtypes.get(name, 'float32')}"
            return Explanation(cause, name, f"The {cause} are not those of the golden: {was}{others}.")
    return None


def weights(investigation: Investigation) -> Explanation | None:
    investigation.runner.rewind()
    lost = investigation.runner.tensors.lost()
    return _probe(investigation, "weights", weights_of(investigation.runner), investigation.golden.record.weights, lost)


def inputs(investigation: Investigation) -> Explanation | None:
    unknown = _unknown_inputs(investigation)
    values = {name: value for name, value in inputs_of(investigation.runner).items() if name not in unknown}
    return _probe(investigation, "inputs", values, investigation.golden.record.inputs, set())


def with_the_same(investigation: Investigation) -> str:
    """The start of a sentence on what the fingerprints have ruled out."""
    if unknown := _unknown_inputs(investigation):
        more = f" and {len(unknown) - 1} more" * (len(unknown) > 1)
        return f"With the same weights, and unless what has no fingerprint differs ({unknown[0]}{more})"
    return "With the same weights and inputs"


def _unknown_inputs(investigation: Investigation) -> list[str]:
    runner = investigation.runner
    recorded = investigation.golden.record.inputs  # an early golden has no images or seeds
    is_renamed = not inputs_of(runner).keys() >= set(recorded)
    unrecorded = [name for name in other_inputs_of(runner) if name not in recorded and not is_renamed]
    return [*(f"input.{path}" for path in runner.inputs.unknown()), *unrecorded]


def _probe(
    investigation: Investigation, cause: Cause, values: Mapping[str, object], stored: Sequence[str], lost: set[str]
) -> Explanation | None:
    """`lost` names tensors that the forward pass overwrote, so that their first values are unknown."""
    if investigation.deep and investigation.deep.is_same_function:  # as after weights were fused or split
        return None
    if cause not in investigation.golden.tensors:
        investigation.note(Experiment(cause, "unavailable", "the golden holds no fingerprints"), "fingerprint")
        return None
    now = dict(zip(values, fingerprints(values), strict=True))
    before = dict(zip(stored, investigation.golden.tensors[cause], strict=True))
    changes = {name: text for name, text in _changes(values, now, before).items() if name not in lost}
    if cause == "weights":
        changes = _to_blame(investigation, changes, now, before)
    if not changes:
        investigation.note(Experiment(cause, "pass", f"all {len(now)} match" if len(now) > 1 else ""), "fingerprint")
        return None
    investigation.note(
        Experiment(cause, "fail", f"{len(changes)} of {len(now | before)} fingerprints differ"), "fingerprint"
    )
    name, text = next(iter(changes.items()))
    others = f", and {len(changes) - 1} more differ" if len(changes) > 1 else ""
    key, then = investigation.key, investigation.golden.record.key
    moved = changed({"torch": then.torch, **then.libraries}, {"torch": key.torch, **key.libraries})
    since = f" Since the golden was recorded: {', '.join(moved)}." if moved else ""
    return Explanation(cause, name, f"The {cause} are not those of the golden: {name} {text}{others}.{since}")


def _changes(values: Mapping[str, object], now: dict[str, Tensor], before: dict[str, Tensor]) -> dict[str, str]:
    """A tensor that kept its values under a new name is no change."""
    gone, changes = {name: row for name, row in before.items() if name not in now}, {}
    for name, row in now.items():
        if name in before and not is_noise(amount := change(row, before[name]), values[name]):
            changes[name] = f"moved by about {amount:.1g} of its norm" if amount < 10 else "has other values"
    spare = gone | {name: before[name] for name in changes}
    names, norms = list(spare), np.array([float(row[0]) for row in spare.values()])
    for name in [name for name in now if name in changes or name not in before] if gone else ():
        near = (names[at] for at in np.flatnonzero(np.isclose(norms, float(now[name][0]), rtol=_NEAR, atol=0)))
        old = next((n for n in near if n in spare and is_noise(change(now[name], spare[n]), values[name])), None)
        if old is not None:  # as when a layer put into a Sequential renumbers those after it
            del spare[old]
            changes[name] = ""
    added = {name: "is new" for name in now if name not in before and name not in changes}
    removed = {name: "is gone" for name in gone if name in spare}
    return {name: text for name, text in (changes | added | removed).items() if text}


def _to_blame(
    investigation: Investigation, changes: dict[str, str], now: dict[str, Tensor], before: dict[str, Tensor]
) -> dict[str, str]:
    """A weight that is new or gone is not to blame if weights were only fused or split, or the fault is elsewhere.

    Those that the model has used come first, and not an average that is kept of them.
    """
    new, gone = ([name for name in changes if name not in side] for side in (before, now))
    squares = [sum(float(side[name][0]) ** 2 for name in names) for side, names in ((now, new), (before, gone))]
    if math.isclose(*squares, rel_tol=_SAME_SQUARES) or _is_beside_the_fault(investigation, [*new, *gone]):
        changes = {name: text for name, text in changes.items() if name in now and name in before}
    owners, called = investigation.runner.parts.owners(), investigation.expected.modules
    return dict(sorted(changes.items(), key=lambda item: item[0] in owners and owners[item[0]] not in called))


def _is_beside_the_fault(investigation: Investigation, names: Sequence[str]) -> bool:
    deep, parts = investigation.deep, investigation.runner.parts
    if deep is None or deep.departure is None or any(name in parts.loose for name in names):
        return False
    module = locate_in(investigation, investigation.expected.reference, investigation.float64.trace)
    return module in parts.modules() and not any(name.startswith(f"{module}.") for name in names)
