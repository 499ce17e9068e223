"""A golden from outputs and their limits, and the limits of values that gm cannot run again."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

import msgspec

from gm.compare.bounds import Calibration
from gm.compare.outputs import Outputs, to_records
from gm.compare.sharpness import least_failing
from gm.key import PRECISIONS, Key, Precision
from gm.measure.refusals import require_finite, require_informative
from gm.schema import FORMAT, Golden, Limit, Origin, Record

Limits = dict[str, Limit]  # by path


def values_golden(
    key: Key, outputs: Outputs, allow: Collection[str], origin: Origin = "values"
) -> tuple[Golden, list[str]]:
    """A golden, and warnings, for values that gm cannot run again. Limits follow from dtype, precision and scale."""
    require_finite(outputs, allow)
    limits = {
        precision: {o.path: o.comparator.measure(o.fields, (), Calibration(precision, measured=False)) for o in outputs}
        for precision in PRECISIONS
    }
    warnings = require_informative(outputs, limits[key.precision], key.precision, allow)
    return assemble(key, origin, outputs, limits), warnings


def assemble(
    key: Key, origin: Origin, outputs: Outputs, limits: Mapping[Precision, Limits], *, ignore_faint: bool = False
) -> Golden:
    limited = {}
    for output in outputs:
        own = {p: by_path.get(output.path) or _unmeasured(outputs, output.path, p) for p, by_path in limits.items()}
        if limit := own.get(key.precision):
            least = least_failing(output, limit, ignore_faint=ignore_faint)
            own[key.precision] = msgspec.structs.replace(limit, sees=least)
        limited[output.path] = dataclasses.replace(output, limits=own)
    records, tensors = to_records(Outputs(outputs.layout, limited))
    record = Record(
        format=FORMAT, key=key, origin=origin, layout=outputs.layout, outputs=records, precisions=tuple(limits)
    )
    return Golden(record, tensors)


def _unmeasured(outputs: Outputs, path: str, precision: Precision) -> Limit:
    """For an output that exists only at this precision, which takes `allow=("unstable",)`."""
    output = outputs.by_path[path]
    return output.comparator.measure(output.fields, (), Calibration(precision, measured=False))
