"""The rules by which a case's candidates become goldens. docs/goldens.md states them."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Any

import msgspec

from gm.errors import StoreError
from gm.fallback import baseline_of, current, holder_of, select
from gm.key import PRECISIONS, Key, version_order
from gm.schema import BASELINE, FORMAT, Entry, Meta
from gm.store.pending import CandidateFile
from gm.store.store import Store
from gm.workflows.accept.offers import Offer, amended, next_revision, why_stale
from gm.workflows.accept.plan import Plan
from gm.workflows.request import Decision

_CASE_CHANGED = ("structure", "inputs", "weights", "model")


def plan_accept(store: Store, candidates: Sequence[CandidateFile], decision: Decision) -> Plan:
    """The candidates are those of one case."""
    return _Planner(store, candidates[0].provenance.case, decision).plan(candidates)


class _Planner:
    def __init__(self, store: Store, case: str, decision: Decision) -> None:
        self._store, self._case, self._decision = store, case, decision
        self._plan = Plan(store, case)
        self._offered: set[Key] = set()
        self._witnesses = decision.witnesses.get(case, ())
        self._is_renewed = False

    def plan(self, candidates: Sequence[CandidateFile]) -> Plan:
        offers = self._admit(candidates)
        asked = [offer for offer in offers if not offer.provenance.baseline_only]
        self._offered = {offer.key for offer in asked}
        anchors = sorted(
            (offer for offer in offers if offer.provenance.can_be_baseline), key=self._fitness, reverse=True
        )
        placed = self._settle_baseline(asked, anchors) if asked else None
        reported = {path for result in self._plan.results for path in result.candidates}
        for offer in asked:
            if offer is not placed and offer.candidate.name not in reported:
                self._place(offer)
        self._keep_or_drop([offer for offer in offers if offer.provenance.baseline_only and offer is not placed])
        return self._plan

    def _keep_or_drop(self, companions: list[Offer]) -> None:
        """A candidate that waits may yet need a baseline, so its result lists the companions after it."""
        plan, names = self._plan, tuple(offer.candidate.name for offer in companions)
        if plan.held:
            plan.held += [twin for offer in companions for twin in plan.with_twins(offer)]
            plan.results = [
                msgspec.structs.replace(r, candidates=(*r.candidates, *names)) if r.status == "pending" else r
                for r in plan.results
            ]
        elif all(result.cause != "conflict" for result in plan.results):
            plan.done += [twin.candidate for offer in companions for twin in plan.with_twins(offer)]

    def _admit(self, candidates: Sequence[CandidateFile]) -> list[Offer]:
        """CPU results come first, so that a divergent one is in place for the others to inherit from."""
        by_key: dict[object, list[Offer]] = {}
        for candidate in sorted(
            candidates, key=lambda c: (c.key.backend != "cpu", PRECISIONS.index(c.key.precision), c.key.slug)
        ):
            try:
                offer = Offer.load(candidate)
                self._store.require_room(self._case, candidate.path.stat().st_size)
            except (StoreError, FileNotFoundError) as error:
                if candidate.path.exists():  # a check that passes withdraws its candidate without the lock
                    self._plan.report(candidate, "refused", message=str(error))
                continue
            stale = why_stale(offer, self._plan.entries, candidates)
            holder = holder_of(current(self._plan.entries), offer.key)
            if stale is None or (holder is None and self._was_overtaken(offer)):
                by_key.setdefault((offer.key, offer.provenance.baseline_only), []).append(offer)
            elif offer.provenance.baseline_only:
                self._plan.done.append(candidate)
            elif holder is not None and not self._plan.against(offer, holder):
                self._plan.finish(offer, "unchanged", holder)
            else:
                message = f"{candidate.name} is stale: {stale}. Make it again. `gm reject` drops pending ones."
                self._plan.report(candidate, "refused", cause="stale", message=message)
        return [offer for twins in by_key.values() for offer in self._one_of(twins)]

    def _was_overtaken(self, offer: Offer) -> bool:
        """Whether another process has just recorded the same change, which makes a fresh result no less true."""
        baseline = baseline_of(self._plan.entries)
        is_own = self._decision.is_fresh and not offer.provenance.baseline_only
        return is_own and baseline is not None and not self._plan.against(offer, baseline)

    def _one_of(self, twins: list[Offer]) -> list[Offer]:
        first, *others = twins
        if not any(other.against(first.golden, first.provenance.md5) for other in others):
            self._plan.twins[first.candidate.name] = others
            return [first]
        names = " and ".join(offer.candidate.name for offer in twins)
        for offer in twins:
            message = f"The candidates {names} have the same key and disagree. Accept one of them alone."
            self._plan.report(offer.candidate, "refused", cause="conflict", message=message)
        return []

    def _fitness(self, offer: Offer) -> tuple[object, ...]:
        """Which result makes the best baseline."""
        baseline, key = baseline_of(self._plan.entries), offer.key
        is_in_place = baseline is not None and baseline.key == key
        return (
            is_in_place,
            key.backend == "cpu",
            -PRECISIONS.index(key.precision),
            version_order(key.torch),
            not offer.provenance.baseline_only,
        )

    def _settle_baseline(self, asked: list[Offer], anchors: list[Offer]) -> Offer | None:
        """Open a revision, amend the baseline, or hold everything back. Returns the offer that became the baseline."""
        baseline = baseline_of(self._plan.entries)
        if baseline is None:
            if not anchors:
                message = (
                    "The case has no baseline, and the candidate for one is not here. Accept the whole pending folder."
                )
                for offer in asked:
                    self._plan.report(offer.candidate, "refused", message=message)
            return self._open_revision(anchors[0], None) if anchors else None
        if self._decision.choice == "supersede" and self._decision.reason:
            for offer in anchors:  # an import comes and goes on request, even if the values agree
                if "imported" in (offer.golden.record.origin, baseline.meta.origin):
                    return self._open_revision(offer, baseline)
        for same in anchors:
            if same.golden.record.origin == baseline.meta.origin and not self._plan.against(same, baseline):
                baseline = self._amend(baseline, same, report=same.provenance.baseline_only or same.key != baseline.key)
                break
        forced = self._decision.choice == "supersede"
        apart = [
            offer for offer in asked if self._plan.against(offer, baseline) and (forced or not self._inherits(offer))
        ]
        backed = {
            anchor: [o for o in apart if o is anchor or not o.against(anchor.golden, anchor.provenance.md5)]
            for anchor in anchors
        }
        anchor = next((anchor for anchor in anchors if backed[anchor] and self._plan.against(anchor, baseline)), None)
        if (
            anchor is None
            or self._lane_behind(baseline)
            or (self._decision.choice == "diverge" and self._decision.reason)
        ):
            return None
        has_choice = self._decision.choice is not None or any(
            self._supersedes_by_default(o, baseline) for o in backed[anchor]
        )
        if has_choice and self._decision.reason:
            return self._open_revision(anchor, baseline)
        for offer in asked:  # a new revision would make stale whatever were written now
            needs = None if offer not in apart else "reason" if has_choice else "choice"
            self._plan.hold(offer, needs, self._plan.against(offer, baseline))
        return None

    def _lane_behind(self, baseline: Entry) -> str | None:
        """A lane that has just passed as strictly as the baseline asks: the case itself has then not changed."""
        strict = (found for found in self._witnesses if found.precision == baseline.key.precision)
        return next((found.lane for found in strict if not found.divergent), None)

    def _supersedes_by_default(self, offer: Offer, baseline: Entry) -> bool:
        """Under the same libraries, only the case itself can have changed."""
        if offer.golden.record.origin == "values" and offer.key == baseline.key:
            return True
        judged = [
            e
            for e in self._plan.entries
            if e.name == getattr(offer.provenance.against, "name", None) and not e.meta.divergent
        ]
        same = any(offer.key.shares_libraries_with(entry.key) for entry in (baseline, *judged))
        return same and offer.provenance.cause in _CASE_CHANGED

    def _inherits(self, offer: Offer) -> bool:
        selection = select(self._plan.entries, offer.key)
        return (
            selection is not None and selection.entry.meta.divergent and not self._plan.against(offer, selection.entry)
        )

    def _open_revision(self, anchor: Offer, old: Entry | None) -> Offer:
        parent = old.meta.revision if old else "0"
        revision = next_revision(parent, anchor.provenance.md5)
        outdated = sum(not e.is_baseline and e.key not in self._offered for e in current(self._plan.entries))
        notes = self._plan.widenings(old, anchor)
        entry = self._plan.write(BASELINE, anchor.golden, _meta(anchor, revision, self._decision.reason))
        self._is_renewed = True
        lead = "Revision" if old and old.meta.origin == "imported" else "The case changed: revision"
        message = f"{lead} {revision} supersedes {parent}." if old else None
        stale = f" Goldens of other keys are stale until they are regenerated ({outdated})." if old and outdated else ""
        self._plan.finish(anchor, "written", entry, warnings=notes, message=message and message + stale)
        return anchor

    def _place(self, offer: Offer) -> None:
        entries, decision = self._plan.entries, self._decision
        baseline, selection = baseline_of(entries), select(entries, offer.key)
        assert baseline is not None
        chosen = selection.entry if selection else None
        off = self._plan.against(offer, chosen) if chosen else []
        holder = holder_of(current(entries), offer.key)
        if holder is not None and not off and holder.meta.origin == offer.golden.record.origin:
            holder = self._amend(holder, offer, report=False)
            is_new = any(entry == holder for entry, _ in self._plan.writes)
            self._plan.finish(offer, "written" if is_new else "unchanged", holder)
            return
        apart, inherits = self._plan.against(offer, baseline), self._inherits(offer)
        if off and (twin := next((found.lane for found in self._witnesses if found.key == offer.key), None)):
            message = f"The lane {twin} has the same key and passes, so one golden cannot serve both. Make them agree."
            self._plan.report(offer.candidate, "refused", cause="conflict", message=message)
        elif apart and not inherits and (decision.choice != "diverge" or offer.key == baseline.key):
            self._plan.hold(offer, "choice", apart, self._only_choice(offer, baseline))
        elif (off or (apart and not inherits)) and not decision.reason:
            self._plan.hold(offer, "reason", off or apart)
        else:
            reason = decision.reason or (chosen.meta.reason if chosen and inherits else None)
            meta = _meta(offer, baseline.meta.revision, reason, divergent=bool(apart) or inherits)
            notes = self._plan.widenings(chosen, offer)
            entry = self._plan.write(BASELINE if offer.key == baseline.key else offer.key.slug, offer.golden, meta)
            self._plan.finish(offer, "written", entry, warnings=notes)

    def _only_choice(self, offer: Offer, baseline: Entry) -> str | None:
        """Why one of the two choices is ruled out, and the command for the other."""
        accept, choice = f'gm accept {shlex.quote(self._case)} -m "why"', self._decision.choice
        if offer.key == baseline.key and choice == "diverge":
            return f"This is the baseline's own key, which cannot diverge from itself. Run: {accept} --supersede"
        if self._is_renewed and offer.key != baseline.key and not offer.key.shares_libraries_with(baseline.key):
            why = f"It disagrees with the new baseline, from {baseline.key.environment}. If these versions draw other "
            why += "weights or inputs, use gm.seeded and gm.rand."
        elif not self._is_renewed and (lane := self._lane_behind(baseline)):
            why = f"The lane {lane} still passes, so the case itself has not changed."
        elif self._is_renewed or choice == "supersede":
            why = "It also disagrees with the run that is, or would become, the baseline."
        else:
            return None
        return f"{why} Only --diverge can record it: {accept} --diverge"

    def _amend(self, entry: Entry, offer: Offer, *, report: bool) -> Entry:
        old, known_as = self._plan.read(entry)
        golden = amended(old, offer.golden)
        if golden.record == old.record:
            return entry
        written = self._plan.write(entry.name, golden, entry.meta, known_as)
        if report:
            fields: dict[str, Any] = {"key": entry.key, "precision": entry.key.precision, "candidates": ()}
            self._plan.report(
                offer.candidate, "written", golden=self._store.show(written), message="Its options changed.", **fields
            )
        return written


def _meta(offer: Offer, revision: str, reason: str | None, *, divergent: bool = False) -> Meta:
    provenance = offer.provenance
    return Meta(
        format=FORMAT,
        case=provenance.case,
        test=provenance.test,
        key=offer.key,
        revision=revision,
        divergent=divergent,
        reason=reason,
        origin=offer.golden.record.origin,
        declared=provenance.declared,
        context=provenance.context,
        md5=provenance.md5,
    )
