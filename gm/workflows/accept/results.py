"""The outcomes of the accept rules as results."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from gm.choice import Choice
from gm.result import Result, Status
from gm.schema import Entry, Provenance
from gm.store.git import SHORT_COMMIT
from gm.store.pending import CandidateFile
from gm.store.store import Store
from gm.workflows.accept.branch import is_on_this_branch
from gm.workflows.accept.contents import Contents
from gm.workflows.accept.outcomes import (
    Amending,
    CandidateFacts,
    CandidateOutcome,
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
from gm.workflows.accept.widening import widenings

_WIDENINGS_SHOWN = 5


def results_of(ruling: Ruling, store: Store, contents: Contents) -> list[Result]:
    results = []
    for outcome in ruling.outcomes:
        result = _result(outcome, ruling, store)
        if isinstance(outcome, (Written, Superseding)) and outcome.follows:
            result = result.warned(*_widened(contents, outcome.follows, outcome.candidate))
        if result.status in ("written", "pending") and (note := other_code(outcome.candidate.provenance, store)):
            result = result.warned(note)
        results.append(result)
    return results


def unreadable(file: CandidateFile, error: Exception) -> Result:
    return replace(_about(file, "refused"), message=str(error))


def only_choice(results: Iterable[Result]) -> Choice | None:
    """The choice that is left for a case, if one of its candidates rules out the other."""
    left = {result.open_choice for result in results if result.needs == "choice"} - {None}
    return left.pop() if len(left) == 1 else None


def other_code(made: Provenance, store: Store) -> str | None:
    """A warning if a candidate was made from other code than is here."""
    head = store.head
    if made.edits and made.commit == head and made.edits != store.edits:
        return "The candidate was made with uncommitted changes that are no longer here. Make sure that you mean it."
    if not made.commit or not head or made.commit == head:
        return None
    then, here = made.commit[:SHORT_COMMIT], head[:SHORT_COMMIT]
    if not is_on_this_branch(store, made.commit):
        return f"The candidate was made at commit {then}, which is not on this branch."
    return f"The candidate was made at commit {then}, and HEAD is {here}. Make sure that the case is the same in both."


def _result(outcome: CandidateOutcome, ruling: Ruling, store: Store) -> Result:
    candidate = outcome.candidate
    names = tuple(each.name for each in ruling.with_duplicates(candidate))
    match outcome:
        case Written(entry=entry) | Superseding(entry=entry) | Unchanged(entry=entry):
            return replace(
                _about(candidate, "unchanged" if isinstance(outcome, Unchanged) else "written"),
                candidates=names,
                golden=store.show(entry),
                divergent=entry.meta.divergent,
                message=_superseded(outcome) if isinstance(outcome, Superseding) else None,
            )
        case Amending(entry=entry):
            return replace(
                _about(candidate, "written"),
                candidates=(),
                key=entry.key,
                precision=entry.key.precision,
                golden=store.show(entry),
                message="Its options changed.",
            )
        case Held():
            return replace(
                _about(candidate, "pending"),
                candidates=(*names, *(each.name for each in ruling.held_baselines)),
                needs=outcome.needs,
                open_choice=outcome.open_choice,
                message=_why_ruled_out(outcome.ruled_out) if outcome.ruled_out else None,
                cause=candidate.provenance.cause,
                where=candidate.provenance.where,
                step=candidate.provenance.step,
                phase=candidate.provenance.phase,
                differences=tuple(outcome.differences),
            )
        case _:
            return _refused(outcome, replace(_about(candidate, "refused"), candidates=names))


def _about(candidate: CandidateFacts | CandidateFile, status: Status) -> Result:
    made, key = candidate.provenance, candidate.key
    return Result(
        case=made.case, test=made.test, precision=key.precision, key=key, status=status, candidates=(candidate.name,)
    )


def _refused(outcome: Stale | Conflict | LaneConflict | NoBaseline, result: Result) -> Result:
    match outcome:
        case Stale(candidate=candidate):
            message = (
                f"{candidate.name} is stale: {_why_stale(outcome)}. Make it again. `gm reject` drops pending ones."
            )
            return replace(result, cause="stale", message=message)
        case Conflict(among=among):
            names = " and ".join(candidate.name for candidate in among)
            message = f"The candidates {names} have the same key and disagree. Accept one of them alone."
            return replace(result, cause="conflict", message=message)
        case LaneConflict(lane=lane):
            message = f"The lane {lane} has the same key and passes, so one golden cannot serve both. Make them agree."
            return replace(result, cause="conflict", message=message)
        case NoBaseline():
            message = (
                "The case has no baseline, and the candidate for one is not here. Accept the whole pending folder."
            )
            return replace(result, message=message)


def _why_stale(stale: Stale) -> str:
    made = stale.candidate.provenance
    if stale.moved == "revision":
        return f"it was made under revision {made.revision}, and the case is now at {stale.revision or 'no revision'}"
    if stale.moved == "golden" and made.against:
        return f"the golden that it was judged against, {made.against.name}, has changed since"
    return "another golden has been accepted for its key since"


def _why_ruled_out(found: RuledOut) -> str:
    lane_passes = f"The lane {found.lane} still passes"
    match found.why:
        case "own key":
            own = "This is the baseline's own key, which cannot diverge from itself."
            return f"{lane_passes}, so make sure that the case changed. {own}" if found.lane else own
        case "other versions":
            return (
                f"It disagrees with the new baseline, from {found.baseline.environment}. If these versions draw other "
                "weights or inputs, use gm.seeded and gm.rand."
            )
        case "a lane passes":
            return f"{lane_passes}, so the case itself has not changed."
        case "disagrees with the new baseline too":
            return "It also disagrees with the run that is, or would become, the baseline."


def _superseded(outcome: Superseding) -> str | None:
    old, count = outcome.follows, outcome.left_stale
    if old is None:
        return None
    lead = "This" if old.meta.origin == "imported" else "The case changed, so this"
    stale = f" Goldens of other keys are stale until they are regenerated ({count})." if count else ""
    return (
        f"{lead} replaces its expected result (revision {old.meta.revision} -> {outcome.entry.meta.revision}).{stale}"
    )


def _widened(contents: Contents, old: Entry, candidate: CandidateFacts) -> list[str]:
    found = widenings(contents.golden(old.meta.md5), contents.golden(candidate.md5))
    more = [f"{len(found) - _WIDENINGS_SHOWN} more limits widen."] if len(found) > _WIDENINGS_SHOWN else []
    return [*(widening.sentence for widening in found[:_WIDENINGS_SHOWN]), *more]
