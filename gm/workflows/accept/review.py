"""What accepting candidates would change, in numbers. Nothing is written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import msgspec

from gm.errors import StoreError
from gm.fallback import baseline_of, current, holder_of, select
from gm.result import Result
from gm.schema import BASELINE
from gm.store.pending import CandidateFile
from gm.store.store import Store
from gm.workflows.accept.plan import Plan, plan_accept
from gm.workflows.accept.results import only_choice, other_code
from gm.workflows.history.changes import Action, CaseChanges, Change, Changes
from gm.workflows.history.compare import Reader, Side, contrast
from gm.workflows.request import Decision

_WITH_A_REASON = Decision("under review")


def review(store: Store, by_case: Mapping[str, Sequence[CandidateFile]], refused: Sequence[Result]) -> Changes:
    cases, problems = [], list(refused)
    stored = store.scan()[0] if by_case else {}
    store.prefetch([entry for case in by_case for entry in current(stored.get(case, []))])
    for case, candidates in by_case.items():
        try:
            plan = plan_accept(store, candidates, _WITH_A_REASON)
            problems += [result for result in plan.results if result.status == "refused"]
            cases.append(_Reviewer(store, case, plan).summary(candidates))
        except StoreError as error:
            problems.append(Result(case=case, precision=None, status="error", message=str(error)))
    return Changes(tuple(case for case in cases if case.changes), tuple(problems))


class _Reviewer:
    def __init__(self, store: Store, case: str, plan: Plan) -> None:
        self._store, self._case, self._plan = store, case, plan
        self._before, self._reader = store.entries(case), Reader(store, plan.writes)
        self._old, self._new = baseline_of(self._before), baseline_of(plan.entries)

    def summary(self, candidates: Sequence[CandidateFile]) -> CaseChanges:
        """A baseline-only candidate is shown only if it would become the baseline."""
        by_name = {candidate.name: candidate for candidate in candidates}
        results = [result for result in self._plan.results if result.status != "refused" and result.candidates]
        shown = [(by_name[result.candidates[0]], result) for result in results]
        bare = plan_accept(self._store, candidates, Decision())
        needs = {result.needs for result in (*bare.results, *self._plan.results)}
        keys = {candidate.key for candidate, _ in shown}
        live = current(self._plan.entries)
        notes = (other_code(candidate.provenance, self._store) for candidate, _ in shown)
        return CaseChanges(
            case=self._case,
            old_revision=self._old.meta.revision if self._old else None,
            new_revision=self._new.meta.revision if self._new else None,
            changes=tuple(self._change(candidate, result) for candidate, result in shown),
            needs="choice" if "choice" in needs else "reason" if "reason" in needs else None,
            open_choice=only_choice([*bare.results, *self._plan.results]),
            stale=tuple(
                entry.name
                for entry in current(self._before)
                if entry in self._plan.entries and entry not in live and entry.key not in keys
            ),
            missing_lanes=tuple(
                name
                for name, lane in self._store.project.config.lanes.items()
                if not any(map(lane.claims, (*keys, *(entry.key for entry in live))))
            ),
            notes=tuple(dict.fromkeys(filter(None, notes))),
        )

    def _change(self, candidate: CandidateFile, result: Result) -> Change:
        provenance, selection = candidate.provenance, select(self._before, candidate.key)
        is_baseline = self._new is not None and result.golden == self._store.show(self._new)
        baseline = self._reader.golden(self._new) if self._new else None
        change = contrast(
            self._action(candidate, result, is_baseline),
            Side(BASELINE if is_baseline else candidate.key.slug, candidate.load(), provenance.context, baseline),
            self._reader.side(selection.entry, self._old) if selection else None,
        )
        return msgspec.structs.replace(
            change,
            divergent=result.divergent,
            cause=provenance.cause,
            where=provenance.where,
            step=provenance.step,
            phase=provenance.phase,
            candidate=candidate.name,
            commit=provenance.commit,
        )

    def _action(self, candidate: CandidateFile, result: Result, is_baseline: bool) -> Action:
        if result.status == "unchanged":
            return "keep"
        return "replace" if (self._old if is_baseline else holder_of(self._before, candidate.key)) else "add"
