"""Candidates as accept sees them: loaded, checked for staleness, and compared again without running any model."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from gm.compare.comparators.custom import Custom
from gm.compare.outputs import stored_outputs
from gm.errors import StoreError
from gm.fallback import baseline_of, current, holder_of
from gm.key import Key
from gm.names import output_name
from gm.result import UNBOUNDED, Difference
from gm.schema import Entry, Golden, Limit, Provenance
from gm.store.git import SHORT_COMMIT
from gm.store.pending import CandidateFile
from gm.store.store import Store
from gm.workflows.accept.summary import describe_outputs
from gm.workflows.check.candidate import disputes

_WIDER = 1.5  # two measurements of the same noise differ by up to about this much


@dataclass(frozen=True, eq=False)
class Offer:
    candidate: CandidateFile
    golden: Golden

    @classmethod
    def load(cls, candidate: CandidateFile) -> Offer:
        golden = candidate.load()
        try:
            stored_outputs(built_in(golden))
            describe_outputs(golden)
        except (LookupError, TypeError, ValueError) as error:
            raise StoreError(
                f"{candidate.name} is damaged: its record does not fit its tensors ({error!r})."
            ) from error
        return cls(candidate, golden)

    @property
    def provenance(self) -> Provenance:
        return self.candidate.provenance

    @property
    def key(self) -> Key:
        return self.candidate.key

    def against(self, other: Golden, md5: str) -> list[Difference]:
        """How this candidate disagrees with a golden, which had the hash `md5` when the candidate was made.

        A user's own comparator is code, which accept never runs. For its outputs the candidate's verdict stands.
        """
        mine, theirs = built_in(self.golden), built_in(other)
        found = disputes(stored_outputs(mine), self.key.precision, theirs)
        if found is None:  # only the candidate has a limit for its precision
            found = disputes(stored_outputs(theirs), "fp32", mine) or []
        own = [output.path for output in self.golden.record.outputs if output.comparator.kind == Custom.kind]
        if own and not found and md5 in self.provenance.opposes:
            return [Difference(path=own[0], kind="distance", ratio=UNBOUNDED, detail="differs by your own comparator")]
        return found


def next_revision(parent: str, baseline_md5: str) -> str:
    count = parent.partition("-")[0]
    digest = hashlib.sha256(f"{parent} {baseline_md5}".encode()).hexdigest()[:8]
    return f"{int(count) + 1 if count.isdecimal() else 1}-{digest}"


def other_code(provenance: Provenance, store: Store) -> str | None:
    head = store.head
    if provenance.edits and provenance.commit == head and provenance.edits != store.edits:
        return "The candidate was made with uncommitted changes that are no longer here. Make sure that you mean it."
    if not provenance.commit or not head or provenance.commit == head:
        return None
    made, here = provenance.commit[:SHORT_COMMIT], head[:SHORT_COMMIT]
    return f"The candidate was made at commit {made}, and HEAD is {here}. Make sure that the case is the same in both."


def why_stale(offer: Offer, entries: Sequence[Entry], batch: Sequence[CandidateFile]) -> str | None:
    """A candidate made before the case had any golden was judged against nothing, so nothing can have moved.

    Nor is one stale if it came with the candidate that opened the current revision: that accept is being resumed.
    """
    provenance, baseline, holder = offer.provenance, baseline_of(entries), holder_of(entries, offer.key)
    revision = baseline.meta.revision if baseline else None
    if holder_of(current(entries), offer.key) is None and any(
        (other.revision, other.commit) == (provenance.revision, provenance.commit)
        and next_revision(other.revision or "0", other.md5) == revision
        for other in (candidate.provenance for candidate in batch)
    ):
        return None
    if provenance.revision is not None and provenance.revision != revision:
        return f"it was made under revision {provenance.revision}, and the case is now at {revision or 'no revision'}"
    if provenance.against is not None and provenance.against not in [entry.stamp for entry in entries]:
        return f"the golden that it was judged against, {provenance.against.name}, has changed since"
    if not provenance.baseline_only and holder is not None and holder.meta.md5 != provenance.replaces:
        return "another golden has been accepted for its key since"
    return None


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


def widenings(old: Golden, new: Golden) -> list[str]:
    """The limits that a candidate would loosen."""
    before, found = {output.path: output for output in old.record.outputs}, []
    for output in new.record.outputs:
        previous, name, own = before.get(output.path), output_name(output.path), output.tolerance
        if previous is not None and own is not None and previous.tolerance != own:
            found.append(f"{name} gets your tolerance: rtol {own.rtol:g}, atol {own.atol:g}")
        for precision, limit in output.limits.items() if previous and not own else ():
            if previous and (was := previous.limits.get(precision)) and (pair := _widest(was, limit)):
                found.append(f"the {precision} limit of {name} widens from {pair[0]:.2g} to {pair[1]:.2g}")
    return found


def _widest(old: Limit, new: Limit) -> tuple[float, float] | None:
    pairs = [(old.bounds[field].atol, bound.atol) for field, bound in new.bounds.items() if field in old.bounds]
    pairs += [(old.shares.get(name, 0.0), share) for name, share in new.shares.items()]
    return next(((was, now) for was, now in pairs if now > _WIDER * was), None)


def built_in(golden: Golden) -> Golden:
    """Without the outputs that a user's own comparator judges."""
    outputs = tuple(output for output in golden.record.outputs if output.comparator.kind != Custom.kind)
    return Golden(msgspec.structs.replace(golden.record, outputs=outputs), golden.tensors)
