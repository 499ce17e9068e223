"""The tensors behind the accept rules: goldens and candidates by hash, compared without running any model."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from gm.compare.comparators.custom import Custom
from gm.compare.outputs import Output, stored_outputs
from gm.compare.recorded import as_recorded
from gm.errors import StoreError
from gm.fallback import baseline_of, current
from gm.judge.ties import tipped_in
from gm.result import UNBOUNDED, Difference
from gm.schema import Entry, Golden, OutputRecord, tensor_name
from gm.store.format import hash_of, pieces_of
from gm.store.pending import CandidateFile
from gm.store.store import Store
from gm.store.summary import describe_outputs
from gm.tensors.tree import ROOT, descend
from gm.workflows.accept.outcomes import CandidateFacts
from gm.workflows.check.candidate import disputes


class Contents:
    """The goldens of one case, stored or not. A stored one is read only when it is asked about."""

    def __init__(self, store: Store, entries: Sequence[Entry]) -> None:
        self._store = store
        self._stored = {entry.meta.md5: entry for entry in entries}
        self._current = {entry.meta.md5 for entry in current(entries)}
        self._baseline = baseline_of(entries)
        self._goldens: dict[str, Golden] = {}
        self._known_as: dict[str, str] = {}  # for an amended golden, the hash that candidates know it by

    def load(self, file: CandidateFile) -> CandidateFacts:
        golden = file.load()
        try:
            stored_outputs(built_in(golden))
            describe_outputs(golden)
        except (LookupError, TypeError, ValueError) as error:
            raise StoreError(f"{file.name} is damaged: its record does not fit its tensors ({error!r}).") from error
        return CandidateFacts(file.name, golden.record.key, golden.record.origin, self._keep(golden), file.provenance)

    def golden(self, md5: str) -> Golden:
        if md5 not in self._goldens:
            self._goldens[md5] = self._store.read(self._stored[md5])
        return self._goldens[md5]

    def disagree(self, candidate: CandidateFacts, md5: str) -> list[Difference]:
        """How a candidate disagrees with a golden.

        Accept runs no code. Where the candidate's own run failed, as by an operator or by the user's own comparator, or
        passed by a tie in float64, that verdict stands.
        """
        mine, theirs, made = built_in(self.golden(candidate.md5)), built_in(self.golden(md5)), candidate.provenance
        if self._known_as.get(md5, md5) in made.tied:
            return []
        found = disputes(stored_outputs(mine), candidate.key.precision, self._with_reference(theirs, md5), mine)
        if found is None:  # only the candidate has a limit for its precision
            found = disputes(stored_outputs(theirs), "fp32", mine, theirs) or []
        if not found and self._known_as.get(md5, md5) in made.opposes:
            outputs = self.golden(candidate.md5).record.outputs
            own = [output.path for output in outputs if output.comparator.kind == Custom.kind]
            detail = "differs by your own comparator" if own else "failed a deep check in the run that made it"
            return [Difference(path=own[0] if own else ROOT, kind="distance", ratio=UNBOUNDED, detail=detail)]
        return found

    def _with_reference(self, golden: Golden, md5: str) -> Golden:
        """A stored golden that agrees with the baseline is stored without the reference that they share."""
        entry = self._stored.get(self._known_as.get(md5, md5))
        if golden.reference or entry is None or entry.meta.divergent or self._baseline is None:
            return golden
        return golden.with_reference(built_in(self.golden(self._baseline.meta.md5)).reference)

    def amend(self, candidate: CandidateFacts, md5: str) -> str:
        """The hash of a golden with the options of a candidate that agrees with it."""
        old = self.golden(md5)
        new = amended(old, self.golden(candidate.md5))
        if new.record == old.record:
            return md5
        new_md5 = self._keep(new)
        self._known_as[new_md5] = self._known_as.get(md5, md5)
        return new_md5

    def to_write(self, entry: Entry, baseline: Entry | None) -> tuple[Entry, Golden]:
        """Complete an entry of a ruling, and give its contents. `baseline` is the one after the ruling."""
        md5 = entry.meta.md5
        if not entry.is_baseline and not entry.meta.divergent and baseline and self.golden(baseline.meta.md5).reference:
            md5 = self._keep(self.golden(md5).with_reference(None))
        golden = self.golden(md5)
        meta = msgspec.structs.replace(
            entry.meta, format=golden.record.format, md5=md5, outputs=describe_outputs(golden)
        )
        return Entry(entry.name, sum(memoryview(piece).nbytes for piece in pieces_of(golden)), meta), golden

    def _keep(self, golden: Golden) -> str:
        """The hash is computed, since the one in a candidate's file is only a claim."""
        md5 = hash_of(golden)
        if md5 not in self._current:  # an equal candidate must not hide that the stored data is lost
            self._goldens[md5] = golden
        return md5


def amended(old: Golden, new: Golden) -> Golden:
    """A golden with the options of a result that agrees with it: limits for more precisions, and the user's tolerance.

    A golden that lacks what the deep checks need also gets that. Its values and its own limits stay,
    so that amending never lets drift in.
    """
    fresh: dict[str, OutputRecord | Output] = {output.path: output for output in new.record.outputs}
    if old.record.has("gradient"):  # its parameters may have other names
        fresh |= as_recorded(stored_outputs(built_in(new)), old).by_path
    lists = {item.path: node.path for node in descend(old.record.layout) for item in node.children}
    for output in old.record.outputs:  # it may hold a long list of floats by item
        fresh.setdefault(output.path, fresh.get(lists.get(output.path, output.path), output))
    added = [precision for precision in new.record.precisions if precision not in old.record.precisions]
    outputs = tuple(
        msgspec.structs.replace(
            output,
            tolerance=fresh[output.path].tolerance,
            limits=output.limits | {precision: fresh[output.path].limits[precision] for precision in added},
        )
        for output in old.record.outputs
    )
    precisions = (*old.record.precisions, *added)
    refused = {p: refusal for p, refusal in (new.record.refused | old.record.refused).items() if p not in precisions}
    record = msgspec.structs.replace(old.record, outputs=outputs, precisions=precisions, refused=refused)
    accuracy = {p: found for p, found in new.record.accuracy.items() if p in precisions} | old.record.accuracy
    if old.record.key == new.record.key and (at := old.record.key.precision) in new.record.accuracy:
        kernels = new.record.accuracy[at].kernels | accuracy[at].kernels
        accuracy[at] = msgspec.structs.replace(accuracy[at], kernels=kernels)
    is_whole = set(old.record.lacks) <= set(new.record.lacks) and (old.record.steps or not new.record.steps)
    if is_whole or old.record.origin != "run":
        same = Golden(msgspec.structs.replace(record, accuracy=accuracy), old.tensors)
        if old.reference is None or new.reference is None:
            return same
        under = {p: new.reference.under(p) for p in added if p in new.reference.record.under}
        return same.with_reference(old.reference.with_under(under))
    accuracy |= {p: found for p, found in new.record.accuracy.items() if p in precisions}
    own = old.record.key.precision
    if own in accuracy:  # the new run's decisions need not be those of the stored values
        accuracy[own] = msgspec.structs.replace(accuracy[own], tipped=tipped_in(old))
    unavailable = {name: why for name, why in record.unavailable.items() if name != "reference"}
    unavailable |= {name: why for name, why in new.record.unavailable.items() if name == "reference"}
    record = msgspec.structs.replace(
        record, format=new.record.format, accuracy=accuracy, dtypes=new.record.dtypes, unavailable=unavailable
    )
    record = msgspec.structs.replace(
        record,
        digest=new.record.digest,
        draws=new.record.draws,
        unportable=new.record.unportable,
        lacks=new.record.lacks,
        steps=old.record.steps or new.record.steps,
    )
    written = tuple(output for output in new.record.outputs if output.site.role == "written")
    tensors = {name: new.tensors[name] for name in (tensor_name(output.path, "") for output in written)}
    record = msgspec.structs.replace(record, outputs=(*outputs, *written))
    return Golden(record, old.tensors | tensors).with_reference(new.reference)


def built_in(golden: Golden) -> Golden:
    """Without the outputs that a user's own comparator judges."""
    outputs = tuple(output for output in golden.record.outputs if output.comparator.kind != Custom.kind)
    own = Golden(msgspec.structs.replace(golden.record, outputs=outputs), golden.tensors)
    own = own.with_under({precision: built_in(golden.under(precision)) for precision in golden.record.under})
    return own.with_reference(built_in(golden.reference)) if golden.reference else own
