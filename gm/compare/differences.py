"""A whole result against a golden."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping

import msgspec
import torch
from torch import Tensor

from gm.compare.comparators.base import Comparator, field_path, structural, tensors_of
from gm.compare.comparators.custom import Custom
from gm.compare.comparators.elementwise import Elementwise
from gm.compare.comparators.masked import Masked, fits, is_binary
from gm.compare.gain import has_overall_limit
from gm.compare.outputs import Output, Outputs, stored_outputs
from gm.compare.recorded import as_recorded, restricted
from gm.key import Precision
from gm.result import Difference
from gm.schema import SCORES, Golden, Limit, Node, Site, tensor_name
from gm.tensors.blocks import blocks
from gm.tensors.kinds import WORDS, comparable, dtype_name, is_inexact
from gm.tensors.tree import Leaf, descend

# Autocast on a GPU and on a CPU differ in what they keep in float32, such as softmax. cuDNN's RNNs run in float16
# even under bfloat16.
_AUTOCAST_DTYPES: dict[Precision, set[str]] = {
    "fp16": {"float32", "float16"},
    "bf16": {"float32", "float16", "bfloat16"},
}


def failures(actual: Outputs, golden: Golden, precision: Precision, *, check_dtypes: bool = True) -> list[Difference]:
    """The outputs that are over the golden's limit for this precision, worst first. Empty if all pass."""
    found = _differences(actual, golden, precision, check_dtypes, thorough=False)
    return _worst_first([difference for difference in found if difference.failed])


def distances(actual: Outputs, golden: Golden, precision: Precision, *, check_dtypes: bool = True) -> list[Difference]:
    """How far every output is from the golden, worst first, whether it passes or not."""
    return _worst_first(list(_differences(actual, golden, precision, check_dtypes, thorough=True)))


def is_identical(actual: Outputs, golden: Golden) -> bool:
    """Whether all that the golden keeps of a result is the same bit for bit. Any NaN equals any other."""
    actual = as_recorded(actual, golden)
    if any(_other_outputs(actual, golden)):
        return False
    for record in golden.record.outputs:
        fields = actual.by_path[record.path].fields
        stored = {field: golden.tensors[tensor_name(record.path, field)] for field in record.dtypes} | record.constants
        if fields.keys() != stored.keys() or not all(_same_bits(fields[field], stored[field]) for field in stored):
            return False
    return True


def are_identical(first: Outputs, second: Outputs) -> bool:
    """The same for two results."""
    own, theirs = first.leaves(), second.leaves()
    return own.keys() == theirs.keys() and all(_same_bits(leaf, theirs[place]) for place, leaf in own.items())


def masked_by(actual: Outputs, golden: Golden, precision: Precision, inputs: Mapping[str, Tensor]) -> str | None:
    """The path of an input of zeros and ones that has a 0 at every failing element, if some element fails."""
    actual = as_recorded(actual, golden)
    masks = {name: comparable(tensor.detach().cpu()) != 0 for name, tensor in inputs.items() if is_binary(tensor)}
    if not masks or not (found := failures(actual, golden, precision, check_dtypes=False)):
        return None
    stored = stored_outputs(golden, metrics_of(actual)).by_path
    if any(difference.kind == "structure" or difference.path not in stored for difference in found):
        return None

    def excuses(name: str, expected: Output) -> bool:
        output, tensor, mask = actual.by_path[expected.path], expected.fields.get(""), {"mask": masks[name]}
        if expected.comparator.kind != Elementwise.kind or not fits(masks[name], tensor):
            return False
        return Masked(name).agrees(output.fields | mask, expected.fields | mask, limit_for(output, expected, precision))

    names = sorted(masks, key=lambda name: "mask" not in name.lower())
    return next((name for name in names if all(excuses(name, stored[difference.path]) for difference in found)), None)


def limit_for(actual: Output, expected: Output, precision: Precision) -> Limit:
    """The tolerance that the case gives now wins over what was measured."""
    measured = expected.limits[precision]
    if actual.tolerance:
        return expected.comparator.own_limit(expected.fields, measured, actual.tolerance)
    tensors = tensors_of(expected.fields)
    bounded = ((tensors[field], bound) for field, bound in measured.bounds.items() if field in tensors)
    if any(has_overall_limit(tensor, bound, measured.source) for tensor, bound in bounded):
        return msgspec.structs.replace(measured, sees=None)  # that limit is not stored, so a stored figure may miss it
    return measured


def at_site(site: Site, differences: Iterable[Difference]) -> list[Difference]:
    return [msgspec.structs.replace(difference, site=site) for difference in differences]


def metrics_of(outputs: Outputs) -> dict[str, Comparator]:
    return {output.path: output.comparator for output in outputs if isinstance(output.comparator, Custom)}


def _differences(
    actual: Outputs, golden: Golden, precision: Precision, check_dtypes: bool, thorough: bool
) -> Iterator[Difference]:
    if unlike := actual.unlike(golden.record.steps):
        actual, golden = restricted(actual, golden, lambda path, _: path not in unlike)
    actual = as_recorded(actual, golden)
    if changed := list(_other_outputs(actual, golden)):
        yield from changed
        return
    # These are `loss.item()` in place of `loss`, or the reverse.
    swapped = functools.cache(lambda: _numbers_in(actual.layout) ^ _numbers_in(golden.record.layout))
    for expected in stored_outputs(golden, metrics_of(actual)):
        output = actual.by_path[expected.path]
        limit, site = limit_for(output, expected, precision), output.site if output.is_beside else expected.site
        recast = list(_other_dtypes(output, expected, precision, golden)) if check_dtypes else []
        if recast and expected.path not in swapped():
            yield from at_site(site, recast)
        elif thorough or not expected.comparator.agrees(output.fields, expected.fields, limit):
            found = expected.comparator.differences(expected.path, output.fields, expected.fields, limit)
            yield from at_site(site, found)


def _numbers_in(layout: Node) -> set[str]:
    return {node.path for node in descend(layout) if node.kind == "number"}


def _other_outputs(actual: Outputs, golden: Golden) -> Iterator[Difference]:
    records = {record.path: record for record in golden.record.outputs}
    for path, record in records.items():
        if path not in actual.by_path:
            yield from at_site(
                record.site, [structural(path, "is no longer changed" if record.site.role == "written" else "is gone")]
            )
        elif (spec := actual.by_path[path].comparator.spec) != record.comparator:
            now, before = (" ".join([s.kind, *map(str, s.options.values())]) for s in (spec, record.comparator))
            yield from at_site(
                record.site, [structural(path, f"is now compared as {now}, and was recorded as {before}")]
            )
    for output in (output for output in actual if output.path not in records):
        yield from at_site(output.site, [structural(output.path, "is new")])


def _other_dtypes(actual: Output, expected: Output, precision: Precision, golden: Golden) -> Iterator[Difference]:
    now = tensors_of(actual.fields)
    for field, tensor in tensors_of(expected.fields).items():
        allowed = {dtype_name(tensor), expected.limits[precision].dtypes.get(field)}
        if precision != golden.record.key.precision and precision in _AUTOCAST_DTYPES and is_inexact(tensor):
            allowed |= _AUTOCAST_DTYPES[precision]
        if field in now and dtype_name(now[field]) not in allowed:
            yield structural(
                field_path(actual.path, field), f"is {dtype_name(now[field])}, expected {dtype_name(tensor)}"
            )


def _same_bits(actual: Leaf, expected: Leaf) -> bool:
    if isinstance(actual, str) or isinstance(expected, str):
        return isinstance(actual, str) and isinstance(expected, str) and actual == expected
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    return all(_same_block(actual[block], expected[block]) for block in blocks(expected.shape))


def _same_block(actual: Tensor, expected: Tensor) -> bool:
    now, before = (torch.view_as_real(t) if t.is_complex() else t for t in (actual, expected))
    a, e = (tensor.view(WORDS[tensor.element_size()]) for tensor in (now, before))
    if torch.equal(a, e):
        return True
    blank = comparable(before).isnan()
    return bool(blank.any()) and bool(((a == e) | (blank & comparable(now).isnan())).all())


def _worst_first(differences: list[Difference]) -> list[Difference]:
    """Scores come last, since users know them least."""
    return sorted(differences, key=lambda each: (each.site.role in SCORES, each.kind != "structure", -each.ratio))
