"""The rules by which a case's candidates become goldens, as a pure function. docs/guides/goldens.md states them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence

import msgspec

from gm.choice import can_diverge, supersedes_by_default
from gm.fallback import baseline_of, current, holder_of, select
from gm.key import PRECISIONS, Key, version_order
from gm.result import Difference, Needs
from gm.schema import BASELINE, FORMAT, Entry, Meta
from gm.workflows.accept.outcomes import (
    Amending,
    CandidateFacts,
    Conflict,
    Held,
    LaneConflict,
    NoBaseline,
    RuledOut,
    Ruling,
    Stale,
    Superseding,
    Unchanged,
    Written,
)
from gm.workflows.request import Decision

# Both take a candidate and the hash of a golden: a stored one, another candidate's, or one that `Amend` returned.
Disagree = Callable[[CandidateFacts, str], Sequence[Difference]]
Amend = Callable[[CandidateFacts, str], str]  # the hash of that golden with the candidate's options


def rule_on(
    entries: Sequence[Entry], candidates: Sequence[CandidateFacts], decision: Decision, disagree: Disagree, amend: Amend
) -> Ruling:
    """Decide about the candidates of one case, given its goldens. Nothing is read and nothing is written."""
    return _Rules(entries, candidates, decision, disagree, amend).apply()


def next_revision(parent: str, baseline_md5: str) -> str:
    count = parent.partition("-")[0]
    digest = hashlib.sha256(f"{parent} {baseline_md5}".encode()).hexdigest()[:8]
    return f"{int(count) + 1 if count.isdecimal() else 1}-{digest}"


def staleness(candidate: CandidateFacts, entries: Sequence[Entry], batch: Sequence[CandidateFacts]) -> Stale | None:
    """What has moved since a candidate was made. If the case had no golden then, nothing can have.

    Nor is one stale if it came with the candidate that opened the current revision: that accept is being resumed.
    """
    made, baseline, holder = candidate.provenance, baseline_of(entries), holder_of(entries, candidate.key)
    revision = baseline.meta.revision if baseline else None
    if holder_of(current(entries), candidate.key) is None and any(
        (other.revision, other.commit) == (made.revision, made.commit)
        and next_revision(other.revision or "0", other.md5) == revision
        for other in (each.provenance for each in batch)
    ):
        return None
    if made.revision is not None and made.revision != revision:
        return Stale(candidate, "revision", revision)
    if made.against is not None and made.against not in [entry.stamp for entry in entries]:
        return Stale(candidate, "golden", revision)
    if not made.baseline_only and holder is not None and holder.meta.md5 != made.replaces:
        return Stale(candidate, "holder", revision)
    return None


class _Rules:
    def __init__(
        self,
        entries: Sequence[Entry],
        candidates: Sequence[CandidateFacts],
        decision: Decision,
        disagree: Disagree,
        amend: Amend,
    ) -> None:
        self._candidates, self._decision, self._disagree, self._amend = candidates, decision, disagree, amend
        self._ruling = Ruling(list(entries))
        self._lane_passes = decision.lane_passes.get(candidates[0].provenance.case, ()) if candidates else ()

    def apply(self) -> Ruling:
        admitted = self._admit()
        asked = [candidate for candidate in admitted if not candidate.provenance.baseline_only]
        possible = [candidate for candidate in admitted if candidate.provenance.can_be_baseline]
        if asked:
            self._settle_baseline(asked, sorted(possible, key=self._fitness, reverse=True))
        settled = {outcome.candidate for outcome in self._ruling.outcomes if not isinstance(outcome, Amending)}
        for candidate in asked:
            if candidate not in settled:
                self._place(candidate)
        self._keep_or_drop([each for each in admitted if each.provenance.baseline_only and each not in settled])
        return self._ruling

    # Which candidates count

    def _admit(self) -> list[CandidateFacts]:
        """CPU results come first, so that a divergent one is in place for the others to inherit from."""
        by_key: dict[tuple[Key, bool], list[CandidateFacts]] = {}
        for candidate in sorted(
            self._candidates, key=lambda c: (c.key.backend != "cpu", PRECISIONS.index(c.key.precision), c.key.slug)
        ):
            stale = staleness(candidate, self._ruling.entries, self._candidates)
            holder = holder_of(current(self._ruling.entries), candidate.key)
            if stale is None or (holder is None and self._was_overtaken(candidate)):
                by_key.setdefault((candidate.key, candidate.provenance.baseline_only), []).append(candidate)
            elif candidate.provenance.baseline_only:
                self._ruling.done.append(candidate)
            elif holder is not None and not self._against(candidate, holder):
                self._finish(Unchanged(candidate, holder))
            else:
                self._ruling.outcomes.append(stale)
        return [candidate for same_key in by_key.values() for candidate in self._one_of(same_key)]

    def _was_overtaken(self, candidate: CandidateFacts) -> bool:
        """Whether another process has just recorded the same change, which makes a fresh result no less true."""
        baseline = baseline_of(self._ruling.entries)
        is_own = self._decision.is_fresh and not candidate.provenance.baseline_only
        return is_own and baseline is not None and not self._against(candidate, baseline)

    def _one_of(self, same_key: list[CandidateFacts]) -> list[CandidateFacts]:
        first, *others = same_key
        if any(self._disagree(other, first.md5) for other in others):
            self._ruling.outcomes += [Conflict(candidate, same_key) for candidate in same_key]
            return []
        self._ruling.duplicates[first] = others
        return [first]

    # The baseline

    def _fitness(self, candidate: CandidateFacts) -> tuple[object, ...]:
        """Which result makes the best baseline."""
        baseline, key = baseline_of(self._ruling.entries), candidate.key
        return (
            baseline is not None and baseline.key == key,
            key.backend == "cpu",
            -PRECISIONS.index(key.precision),
            version_order(key.torch),
            not candidate.provenance.baseline_only,
        )

    def _settle_baseline(self, asked: list[CandidateFacts], possible: list[CandidateFacts]) -> None:
        """Open a revision, amend the baseline, or hold everything back. `possible` can be the baseline, best first."""
        baseline, decision = baseline_of(self._ruling.entries), self._decision
        if baseline is None and not possible:
            self._ruling.outcomes += map(NoBaseline, asked)
        elif baseline is None:
            self._open_revision(possible[0], asked)
        elif (decision.choice == "supersede" and decision.reason) and (
            imports := [candidate for candidate in possible if "imported" in (candidate.origin, baseline.meta.origin)]
        ):
            self._open_revision(imports[0], asked)  # an import comes and goes on request, even if the values agree
        else:
            self._supersede_if_changed(self._amend_baseline(baseline, possible), asked, possible)

    def _amend_baseline(self, baseline: Entry, possible: list[CandidateFacts]) -> Entry:
        for candidate in possible:
            if candidate.origin == baseline.meta.origin and not self._against(candidate, baseline):
                amended = self._amended(baseline, candidate)
                if amended != baseline and (candidate.provenance.baseline_only or candidate.key != baseline.key):
                    self._ruling.outcomes.append(Amending(candidate, amended))
                return amended
        return baseline

    def _supersede_if_changed(
        self, baseline: Entry, asked: list[CandidateFacts], possible: list[CandidateFacts]
    ) -> None:
        """The case has changed if a possible baseline disagrees with the old one, and backs a result that does."""
        choice, reason = self._decision.choice, self._decision.reason
        apart = [c for c in asked if self._against(c, baseline) and (choice == "supersede" or not self._inherits(c))]
        backers = {new: [c for c in apart if c is new or not self._disagree(c, new.md5)] for new in possible}
        new = next((new for new in possible if backers[new] and self._against(new, baseline)), None)
        if new is None or self._lane_behind(baseline) or (choice == "diverge" and reason):
            return
        has_choice = choice is not None or any(self._supersedes_by_default(c, baseline) for c in backers[new])
        if has_choice and reason:
            self._open_revision(new, asked)
            return
        for candidate in asked:  # a new revision would make stale whatever were written now
            needs: Needs | None = None if candidate not in apart else "reason" if has_choice else "choice"
            self._hold(candidate, needs, self._against(candidate, baseline), baseline)

    def _lane_behind(self, baseline: Entry) -> str | None:
        """A lane that has just passed as strictly as the baseline asks: the case itself has then not changed."""
        strict = (passed for passed in self._lane_passes if passed.key.precision == baseline.key.precision)
        return next((passed.lane for passed in strict if not passed.divergent), None)

    def _supersedes_by_default(self, candidate: CandidateFacts, baseline: Entry) -> bool:
        made = candidate.provenance
        failed = next((e for e in self._ruling.entries if made.against and e.name == made.against.name), None)
        return supersedes_by_default(candidate.key, candidate.origin, made.cause, baseline, failed)

    def _open_revision(self, candidate: CandidateFacts, asked: list[CandidateFacts]) -> None:
        old, replaced = baseline_of(self._ruling.entries), {each.key for each in asked}
        revision = next_revision(old.meta.revision if old else "0", candidate.provenance.md5)
        left_stale = sum(not e.is_baseline and e.key not in replaced for e in current(self._ruling.entries))
        entry = self._write(BASELINE, _meta(candidate, revision, self._decision.reason))
        self._finish(Superseding(candidate, entry, old, left_stale))

    # The other goldens

    def _place(self, candidate: CandidateFacts) -> None:
        """Decide about one candidate, with the baseline settled."""
        entries, decision = self._ruling.entries, self._decision
        baseline, selection = baseline_of(entries), select(entries, candidate.key)
        assert baseline is not None
        chosen = selection.entry if selection else None
        off = self._against(candidate, chosen) if chosen else []
        holder = holder_of(current(entries), candidate.key)
        if holder is not None and not off and holder.meta.origin == candidate.origin:
            holder = self._amended(holder, candidate)
            self._finish(Written(candidate, holder) if holder in self._ruling.writes else Unchanged(candidate, holder))
            return
        apart, inherits = self._against(candidate, baseline), self._inherits(candidate)
        diverges = bool(apart) and not inherits
        if off and (lane := next((passed.lane for passed in self._lane_passes if passed.key == candidate.key), None)):
            self._ruling.outcomes.append(LaneConflict(candidate, lane))
        elif diverges and not (decision.choice == "diverge" and can_diverge(candidate.key, baseline)):
            self._hold(candidate, "choice", apart, baseline, self._ruled_out(candidate, baseline))
        elif (off or diverges) and not decision.reason:
            self._hold(candidate, "reason", off or apart, baseline)
        else:
            reason = decision.reason or (chosen.meta.reason if chosen and inherits else None)
            meta = _meta(candidate, baseline.meta.revision, reason, divergent=bool(apart) or inherits)
            entry = self._write(BASELINE if candidate.key == baseline.key else candidate.key.slug, meta)
            self._finish(Written(candidate, entry, chosen))

    def _inherits(self, candidate: CandidateFacts) -> bool:
        """Whether it agrees with a divergent golden that its key selects."""
        selection = select(self._ruling.entries, candidate.key)
        return (
            selection is not None and selection.entry.meta.divergent and not self._against(candidate, selection.entry)
        )

    def _ruled_out(self, candidate: CandidateFacts, baseline: Entry) -> RuledOut | None:
        is_renewed = any(isinstance(outcome, Superseding) for outcome in self._ruling.outcomes)
        if not can_diverge(candidate.key, baseline):
            return RuledOut("own key", baseline.key, self._lane_behind(baseline))
        if is_renewed and not candidate.key.shares_libraries_with(baseline.key):
            return RuledOut("other versions", baseline.key)
        if not is_renewed and (lane := self._lane_behind(baseline)):
            return RuledOut("a lane passes", baseline.key, lane)
        if is_renewed or self._decision.choice == "supersede":
            return RuledOut("disagrees with the new baseline too", baseline.key)
        return None

    def _keep_or_drop(self, baseline_only: list[CandidateFacts]) -> None:
        """A candidate that waits, or is accepted alone after a conflict, may yet need a baseline."""
        ruling = self._ruling
        files = [each for candidate in baseline_only for each in ruling.with_duplicates(candidate)]
        if ruling.held:
            ruling.held += files
            ruling.held_baselines = baseline_only
        elif not any(isinstance(outcome, (Conflict, LaneConflict)) for outcome in ruling.outcomes):
            ruling.done += files

    # Keeping the books

    def _against(self, candidate: CandidateFacts, entry: Entry) -> Sequence[Difference]:
        return self._disagree(candidate, entry.meta.md5)

    def _amended(self, entry: Entry, candidate: CandidateFacts) -> Entry:
        md5 = self._amend(candidate, entry.meta.md5)
        if md5 == entry.meta.md5:
            return entry
        old, new = entry.meta.scope, candidate.provenance.scope
        scope = old.joined(new) if old and new else old  # an amendment needs no reason, so it may not narrow
        return self._write(entry.name, msgspec.structs.replace(entry.meta, md5=md5, scope=scope))

    def _write(self, name: str, meta: Meta) -> Entry:
        ruling = self._ruling
        formerly = max((other.meta.formerly for other in ruling.entries), key=len, default=())
        scope = meta.scope if name == BASELINE else None
        entry = Entry(name, 0, msgspec.structs.replace(meta, formerly=formerly, scope=scope))
        ruling.entries = [*(other for other in ruling.entries if other.name != name), entry]
        ruling.writes.append(entry)
        return entry

    def _finish(self, outcome: Written | Superseding | Unchanged) -> None:
        self._ruling.done += self._ruling.with_duplicates(outcome.candidate)
        self._ruling.outcomes.append(outcome)

    def _hold(
        self,
        candidate: CandidateFacts,
        needs: Needs | None,
        differences: Sequence[Difference],
        baseline: Entry,
        ruled_out: RuledOut | None = None,
    ) -> None:
        """A choice that was given, and lacks only a reason, stays the open one."""
        choice = self._decision.choice if needs == "reason" else "diverge" if ruled_out else None
        if (choice or needs == "choice") and not can_diverge(candidate.key, baseline):
            choice = "supersede"
        self._ruling.held += self._ruling.with_duplicates(candidate)
        self._ruling.outcomes.append(Held(candidate, needs, differences, choice, ruled_out))


def _meta(candidate: CandidateFacts, revision: str, reason: str | None, *, divergent: bool = False) -> Meta:
    made = candidate.provenance
    return Meta(
        format=FORMAT,
        case=made.case,
        test=made.test,
        key=candidate.key,
        revision=revision,
        divergent=divergent,
        reason=reason,
        origin=candidate.origin,
        declared=made.declared,
        scope=made.scope,
        context=made.context,
        md5=candidate.md5,
    )
