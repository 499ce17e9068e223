"""What accepting a case's candidates would write and report. A plan itself writes nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from gm.result import Difference, Result, Status
from gm.schema import Entry, Golden, Meta
from gm.store.format import encode, md5_of
from gm.store.pending import CandidateFile
from gm.store.store import Store
from gm.workflows.accept.offers import Offer, other_code, widenings
from gm.workflows.accept.summary import describe_outputs

_WIDENINGS_SHOWN = 5


class Plan:
    def __init__(self, store: Store, case: str) -> None:
        self._store = store
        self._goldens: dict[str, tuple[Golden, str]] = {}  # by hash, each with the hash that candidates know it by
        self.entries = store.entries(case)  # the case's goldens after the writes
        self.writes: list[tuple[Entry, bytes]] = []  # in order: the baseline comes first
        self.results: list[Result] = []
        self.done: list[CandidateFile] = []  # no longer needed once the writes are made
        self.held: list[Offer] = []  # still pending, with their companions
        self.twins: dict[str, list[Offer]] = {}  # by a candidate's name: those that agree with it, and share its fate

    def write(self, name: str, golden: Golden, meta: Meta, known_as: str | None = None) -> Entry:
        data = encode(golden)
        entry = Entry(
            name, len(data), msgspec.structs.replace(meta, md5=md5_of(data), outputs=describe_outputs(golden))
        )
        self._goldens[entry.meta.md5] = golden, known_as or entry.meta.md5
        self.entries = [*(other for other in self.entries if other.name != name), entry]
        self.writes.append((entry, data))
        return entry

    def read(self, entry: Entry) -> tuple[Golden, str]:
        if entry.meta.md5 not in self._goldens:
            self._goldens[entry.meta.md5] = self._store.read(entry), entry.meta.md5
        return self._goldens[entry.meta.md5]

    def against(self, offer: Offer, entry: Entry) -> list[Difference]:
        return offer.against(*self.read(entry))

    def widenings(self, old: Entry | None, offer: Offer) -> tuple[str, ...]:
        found = widenings(self.read(old)[0], offer.golden) if old else []
        more = [f"{len(found) - _WIDENINGS_SHOWN} more limits widen"] if len(found) > _WIDENINGS_SHOWN else []
        return tuple(
            f"{text[0].upper()}{text[1:]}." if text.startswith("the") else f"{text}."
            for text in (*found[:_WIDENINGS_SHOWN], *more)
        )

    def with_twins(self, offer: Offer) -> list[Offer]:
        return [offer, *self.twins.get(offer.candidate.name, ())]

    def finish(self, offer: Offer, status: Status, entry: Entry, **fields: Any) -> None:
        self.done += [twin.candidate for twin in self.with_twins(offer)]
        self.report(offer.candidate, status, golden=self._store.show(entry), divergent=entry.meta.divergent, **fields)

    def hold(
        self, offer: Offer, needs: str | None, differences: Sequence[Difference], message: str | None = None
    ) -> None:
        self.held += self.with_twins(offer)
        found = {"cause": offer.provenance.cause, "where": offer.provenance.where, "differences": tuple(differences)}
        self.report(offer.candidate, "pending", needs=needs, message=message, **found)

    def report(self, candidate: CandidateFile, status: Status, **fields: Any) -> None:
        key, provenance = candidate.key, candidate.provenance
        known: dict[str, Any] = {
            "case": provenance.case,
            "test": provenance.test,
            "precision": key.precision,
            "key": key,
            "candidates": (candidate.name, *(twin.candidate.name for twin in self.twins.get(candidate.name, ()))),
        }
        result = Result(status=status, **(known | fields))
        note = None if status in ("refused", "unchanged") else other_code(provenance, self._store)
        self.results.append(result.warned(note) if note else result)
