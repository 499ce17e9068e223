"""The tensors behind the accept rules: goldens and candidates by hash, compared without running any model."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from gm.compare.comparators.custom import Custom
from gm.compare.outputs import stored_outputs
from gm.errors import StoreError
from gm.fallback import current
from gm.result import UNBOUNDED, Difference
from gm.schema import Entry, Golden
from gm.store.format import encode, md5_of
from gm.store.pending import CandidateFile
from gm.store.store import Store
from gm.workflows.accept.outcomes import CandidateFacts
from gm.workflows.accept.summary import describe_outputs
from gm.workflows.check.candidate import disputes


class Contents:
    """The goldens of one case, stored or not. A stored one is read only when it is asked about."""

    def __init__(self, store: Store, entries: Sequence[Entry]) -> None:
        self._store = store
        self._stored = {entry.meta.md5: entry for entry in entries}
        self._current = {entry.meta.md5 for entry in current(entries)}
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

        A user's own comparator is code, which accept never runs. For its outputs the candidate's verdict stands.
        """
        whole = self.golden(candidate.md5)
        mine, theirs = built_in(whole), built_in(self.golden(md5))
        found = disputes(stored_outputs(mine), candidate.key.precision, theirs)
        if found is None:  # only the candidate has a limit for its precision
            found = disputes(stored_outputs(theirs), "fp32", mine) or []
        own = [output.path for output in whole.record.outputs if output.comparator.kind == Custom.kind]
        if own and not found and self._known_as.get(md5, md5) in candidate.provenance.opposes:
            return [Difference(path=own[0], kind="distance", ratio=UNBOUNDED, detail="differs by your own comparator")]
        return found

    def amend(self, candidate: CandidateFacts, md5: str) -> str:
        """The hash of a golden with the options of a candidate that agrees with it."""
        old = self.golden(md5)
        new = amended(old, self.golden(candidate.md5))
        if new.record == old.record:
            return md5
        new_md5 = self._keep(new)
        self._known_as[new_md5] = self._known_as.get(md5, md5)
        return new_md5

    def to_write(self, entry: Entry) -> tuple[Entry, bytes]:
        """Complete an entry of a ruling, and give its bytes."""
        golden = self.golden(entry.meta.md5)
        data, meta = encode(golden), msgspec.structs.replace(entry.meta, outputs=describe_outputs(golden))
        return Entry(entry.name, len(data), meta), data

    def _keep(self, golden: Golden) -> str:
        """The hash is computed, since the one in a candidate's file is only a claim."""
        md5 = md5_of(encode(golden))
        if md5 not in self._current:  # an equal candidate must not hide that the stored data is lost
            self._goldens[md5] = golden
        return md5


def amended(old: Golden, new: Golden) -> Golden:
    """A golden with the options of a result that agrees with it: limits for more precisions, and the user's tolerance.

    Its values and its own limits stay, so that amending never lets drift in.
    """
    fresh = {output.path: output for output in new.record.outputs}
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
    return Golden(
        msgspec.structs.replace(old.record, outputs=outputs, precisions=precisions, refused=refused), old.tensors
    )


def built_in(golden: Golden) -> Golden:
    """Without the outputs that a user's own comparator judges."""
    outputs = tuple(output for output in golden.record.outputs if output.comparator.kind != Custom.kind)
    return Golden(msgspec.structs.replace(golden.record, outputs=outputs), golden.tensors)
