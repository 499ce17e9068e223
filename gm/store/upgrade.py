"""A file's record as the rest of gm has it, and back. Only here does a format's number, or a path, give a fact."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

from msgspec.structs import replace

from gm.schema import GRADIENTS, RESULT, SUFFIXES, Lack, OutputRecord, Record, Role, Site

_LACKS: dict[int, tuple[Lack, ...]] = {1: ("twins", "dtypes", "draws", "ties"), 2: ("twins",)}
_ROLES = {suffix: cast(Role, role) for role, suffix in SUFFIXES.items()}


def upgraded(record: Record) -> Record:
    def with_sites(own: Record) -> Record:
        outputs = [replace(o, site=_site_of(o, own)) if o.is_beside or own.steps else o for o in own.outputs]
        unread = tuple(output for output in outputs if _holds_winners(output))
        lacks: tuple[Lack, ...] = ("scores",) if own.reference and own.reference.unread else _LACKS.get(own.format, ())
        return replace(own, outputs=tuple(outputs[: len(outputs) - len(unread)]), unread=unread, lacks=lacks)

    return _throughout(record, with_sites)


def with_weights(record: Record, prints: Sequence[Sequence[float]]) -> Record:
    """Each gradient with its parameter's fingerprint. `prints` are those of the record's `weights`."""
    by_name = dict(zip(record.weights, map(tuple, prints), strict=False))

    def with_weight(output: OutputRecord) -> OutputRecord:
        return replace(output, weight=by_name.get(output.site.name, ())) if output.site.role == "gradient" else output

    return _throughout(record, lambda own: replace(own, outputs=tuple(map(with_weight, own.outputs))))


def as_in_a_file(record: Record) -> Record:
    """A record that was read gives the bytes that it was read from."""

    def plain(own: Record) -> Record:
        outputs = tuple(replace(output, site=RESULT, weight=()) for output in (*own.outputs, *own.unread))
        return replace(own, outputs=outputs, unread=(), lacks=())

    return _throughout(record, plain)


def _throughout(record: Record, change: Callable[[Record], Record]) -> Record:
    reference = record.reference and _throughout(record.reference, change)
    under = {precision: _throughout(each, change) for precision, each in record.under.items()}
    return change(replace(record, reference=reference, under=under))


def _holds_winners(output: OutputRecord) -> bool:
    """Some files of format 3 have only the winning scores, which a pass's whole scores cannot be set against."""
    return output.site.role == "scores" and output.comparator.kind == "elementwise"


def _site_of(output: OutputRecord, record: Record) -> Site:
    first, _, rest = output.path.partition(".")
    step = int(first) if record.steps and first.isdecimal() else None
    if not output.is_beside and record.steps and record.steps.returns:
        return Site(step=record.steps.count - 1, name=output.path)
    if not output.is_beside:
        return RESULT if step is None else Site(step=step, name=rest)
    if first == GRADIENTS:
        return Site.of_gradient(rest.removesuffix("'"))
    if record.steps and output.path == SUFFIXES["evaluation"]:
        step = record.steps.count - 1
    return Site(step=step, role=_ROLES.get(output.path.rpartition(".")[2], "written"))
