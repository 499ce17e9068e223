"""One golden against the one before it, and each against its baseline: the numbers of `gm review` and `gm diff`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec
from torch import Tensor

from gm.compare.comparators.base import field_path
from gm.compare.comparators.custom import Custom
from gm.compare.differences import distances
from gm.compare.kernel import find_worst
from gm.compare.outputs import stored_outputs
from gm.judge.departure import stored_departure
from gm.key import changes, is_coarser
from gm.result import Difference
from gm.schema import BASELINE, Entry, Golden, tensor_name
from gm.store.format import decode
from gm.store.store import Store
from gm.store.summary import describe_outputs
from gm.workflows.accept.contents import built_in
from gm.workflows.accept.widening import widenings
from gm.workflows.history.changes import Action, Change, Distance


@dataclass(frozen=True)
class Side:
    name: str
    golden: Golden
    context: dict[str, str]
    baseline: Golden | None  # of its own revision


class Reader:
    """Reads goldens of any commit, each once. One serves one case, so that its memory is freed after."""

    def __init__(self, store: Store, unwritten: Iterable[tuple[Entry, Golden]] = ()) -> None:
        self._store = store
        self._read = {entry.meta.md5: golden for entry, golden in unwritten}

    def golden(self, entry: Entry) -> Golden:
        if entry.meta.md5 not in self._read:
            self._read[entry.meta.md5] = decode(self._store.read_version(entry), self._store.show(entry))
        return self._read[entry.meta.md5]

    def side(self, entry: Entry, baseline: Entry | None) -> Side:
        is_own = baseline is not None and baseline.meta.revision == entry.meta.revision
        own, golden = self.golden(baseline) if baseline and is_own else None, self.golden(entry)
        if own and not golden.reference and not entry.meta.divergent and not entry.is_baseline:
            golden = golden.with_reference(own.reference)
        return Side(entry.name, golden, entry.meta.context, own)


def contrast(action: Action, new: Side, old: Side | None) -> Change:
    key = new.golden.record.key
    repeats_old = old is not None and new.baseline is old.golden
    change = Change(
        name=new.name,
        key=key,
        action=action,
        outputs=describe_outputs(new.golden),
        new_to_baseline=None if repeats_old else _to_baseline(new),
    )
    if old is None:
        return change
    return msgspec.structs.replace(
        change,
        environment=(*key.changes_since(old.golden.record.key), *changes(old.context, new.context)),
        new_to_old=gap(new.golden, old.golden, old.name),
        old_to_baseline=_to_baseline(old),
        widens=tuple(widening.phrase for widening in widenings(old.golden, new.golden)),
    )


def _to_baseline(side: Side) -> Distance | None:
    return gap(side.golden, side.baseline, BASELINE) if side.baseline and side.name != BASELINE else None


def gap(new: Golden, old: Golden, against: str) -> Distance:
    """At the coarser of the two precisions, by the limit of whichever has one for it."""
    mine, theirs = new.record.key.precision, old.record.key.precision
    precision = theirs if is_coarser(theirs, mine) else mine
    actual, expected = (new, old) if precision in old.record.precisions else (old, new)
    found = distances(stored_outputs(built_in(actual)), built_in(expected), precision, check_dtypes=mine == theirs)
    if not any(difference.failed for difference in found):  # a change that rounding hides shows in float64
        found = [*_in_float64(built_in(actual), built_in(expected)), *found]
    return Distance(against, tuple(found), tuple(_unjudged(new, old)))


def _in_float64(new: Golden, old: Golden) -> list[Difference]:
    mine, theirs = new.reference, old.reference
    found = stored_departure(mine, theirs, stored_outputs(new)) if mine and theirs else None
    return found.differences if found else []


def _unjudged(new: Golden, old: Golden) -> Iterator[str]:
    now, before = _own_tensors(new), _own_tensors(old)
    for path in sorted(now.keys() | before.keys()):
        one, other = now.get(path), before.get(path)
        if one is None or other is None or one.shape != other.shape:
            yield f"{path} has another structure; your own comparator judges it"
        elif (worst := find_worst(one, other, None)).count:
            yield f"{path} differs by up to {worst.error:.2g}; your own comparator judges it"


def _own_tensors(golden: Golden) -> dict[str, Tensor]:
    own = (output for output in golden.record.outputs if output.comparator.kind == Custom.kind)
    fields = ((output.path, field) for output in own for field in output.dtypes)
    return {field_path(*each): golden.tensors[tensor_name(*each)] for each in fields}
