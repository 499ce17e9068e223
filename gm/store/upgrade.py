"""A file's record as the rest of gm has it, and back. Only here does a format's number, or a path, give a fact."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

from msgspec.structs import replace

from gm.schema import GRADIENTS, RESULT, SUFFIXES, Lack, OutputRecord, Record, Role, Site

_LACKS: dict[int, tuple[Lack, ...]] = {1: ("twins", "dtypes", "draws", "ties"), 2: ("twins",)}
_ROLES = {suffix: cast(Role, role) for role, suffix in SUFFIXES.items()}


def upgraded(record: Record) -> Record:
    return _throughout(record, lambda each: _LACKS.get(each.format, ()), _site_of)


def as_in_a_file(record: Record) -> Record:
    """A record that was read gives the bytes that it was read from."""
    return _throughout(record, lambda _: (), lambda *_: RESULT)


def _throughout(
    record: Record, lacks: Callable[[Record], tuple[Lack, ...]], site_of: Callable[[OutputRecord, Record], Site]
) -> Record:
    sites = ((output, site_of(output, record)) for output in record.outputs)
    return replace(
        record,
        lacks=lacks(record),
        outputs=tuple(output if site is output.site else replace(output, site=site) for output, site in sites),
        reference=record.reference and _throughout(record.reference, lacks, site_of),
        under={precision: _throughout(each, lacks, site_of) for precision, each in record.under.items()},
    )


def _site_of(output: OutputRecord, record: Record) -> Site:
    first, _, rest = output.path.partition(".")
    step = int(first) if record.steps and first.isdecimal() else None
    if not output.is_beside:
        return RESULT if step is None else Site(step=step, name=rest)
    if first == GRADIENTS:
        return Site.of_gradient(rest.removesuffix("'"))
    return Site(step=step, role=_ROLES.get(output.path.rpartition(".")[2], "written"))
