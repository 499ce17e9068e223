"""Finding the former name of a case that has no golden: a case that nothing checks, whose golden it passes.

Pointers give each output's shape and mean size, so only a few goldens are read however many are missing.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from gm.compare.differences import failures
from gm.compare.outputs import Outputs
from gm.errors import StoreError
from gm.fallback import baseline_of, select
from gm.key import Key
from gm.schema import Entry
from gm.store.store import Store
from gm.store.summary import Gist, first_word, gist_of, gists_in
from gm.workflows.orphans.abandoned import Abandoned

_TRIED = 3  # goldens that are read for one check: the nearest is the right one, unless several hold the same values
_NEAR = 0.1  # of the mean size: several times what bf16, the coarsest precision, moves it by


@dataclass(frozen=True)
class _Stored:
    case: str
    entries: Sequence[Entry]
    outputs: Sequence[Gist]  # of the baseline's first tensors


def former_name(store: Store, case: str, key: Key, outputs: Outputs) -> str | None:
    """Only a hint, so a store that cannot be read gives none."""
    with contextlib.suppress(StoreError):
        abandoned, by_output = _survey(store)
        tried = 0
        for stored in _nearest_first(by_output.get(first_word(next(iter(outputs)).path), ()), case, outputs):
            selection = select(stored.entries, key)
            if selection is None or not abandoned.is_abandoned(stored.case, selection.entry.meta.test):
                continue
            golden = store.read(selection.entry)
            if key.precision in golden.record.precisions and not failures(outputs, golden, key.precision):
                return stored.case
            if (tried := tried + 1) == _TRIED:
                break
    return None


@functools.lru_cache(maxsize=1)
def _survey(store: Store) -> tuple[Abandoned, dict[str, list[_Stored]]]:
    """The cases that may be abandoned, by their first output. Case files are loaded only once one is near."""
    abandoned, found = Abandoned(store.project), dict[str, list[_Stored]]()
    for case, entries in store.scan()[0].items():
        meta = baseline.meta if (baseline := baseline_of(entries)) else None
        if meta and meta.outputs and (meta.test is None or abandoned.is_gone(meta.test)):
            found.setdefault(first_word(meta.outputs[0]), []).append(_Stored(case, entries, gists_in(meta.outputs)))
    return abandoned, found


def _nearest_first(pool: Sequence[_Stored], case: str, outputs: Outputs) -> Iterator[_Stored]:
    sizes: dict[str, list[float]] = {}
    for field in (field for output in outputs for field in output.fields.values()) if pool else ():
        if isinstance(field, Tensor):
            shape, size = gist_of(field)
            sizes.setdefault(shape, []).append(size)
    near = [(gap, stored) for stored in pool if (gap := _gap(stored, sizes)) <= _NEAR]
    near.sort(key=lambda pair: (pair[0], -_likeness(pair[1].case, case)))
    return (stored for _, stored in near)


def _gap(stored: _Stored, sizes: Mapping[str, Sequence[float]]) -> float:
    """A shape that the result lacks does not rule a golden out, since the number of detections may vary."""
    gaps = [
        min(abs(size - then) / (max(size, then) or 1) for size in sizes[shape]) if shape in sizes else _NEAR
        for shape, then in stored.outputs
    ]
    return max(gaps, default=0.0)


def _likeness(one: str, other: str) -> int:
    """A rename mostly leaves the start of a name, or its end."""
    return sum(map(operator.eq, one, other)) + sum(map(operator.eq, reversed(one), reversed(other)))
