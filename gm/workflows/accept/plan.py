"""What accepting a case's candidates would write and report. Making a plan writes nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gm.choice import Choice
from gm.errors import StoreError
from gm.fallback import baseline_of
from gm.result import Result
from gm.schema import Entry, Golden
from gm.store.pending import Candidate, CandidateFile, was_gone
from gm.store.store import Store
from gm.workflows.accept.contents import Contents
from gm.workflows.accept.outcomes import CandidateFacts, Held, Ruling
from gm.workflows.accept.rehearsal import rehearse
from gm.workflows.accept.results import results_of, unreadable
from gm.workflows.accept.rules import rule_on
from gm.workflows.request import Decision


@dataclass(frozen=True)
class Plan:
    entries: list[Entry]  # the case's goldens after the writes
    writes: list[tuple[Entry, Golden]]  # in order: the baseline comes first
    results: list[Result]
    done: list[CandidateFile]  # no longer needed once the writes are made
    held: list[tuple[CandidateFile, Candidate]]  # still pending


def plan_accept(store: Store, files: Sequence[CandidateFile], decision: Decision) -> Plan:
    """Load the candidates of one case, apply the rules, and turn their ruling into goldens and results."""
    case = files[0].provenance.case
    entries = store.entries(case)
    contents, loaded, refused = Contents(store, entries), dict[CandidateFacts, CandidateFile](), list[Result]()
    for file in files:
        try:
            candidate = contents.load(file)
            store.require_room(case, file.path.stat().st_size)
            loaded[candidate] = file
        except (StoreError, FileNotFoundError) as error:
            if not was_gone(error):  # a check that passes withdraws its candidate without the lock
                refused.append(unreadable(file, error))
    ruling = rule_on(entries, list(loaded), decision, contents.disagree, contents.amend)
    if any(isinstance(each, Held) and each.needs == "choice" for each in ruling.outcomes):
        _narrow_choices(ruling, rehearse(entries, list(loaded), decision, contents).only)
    writes = [contents.to_write(entry, baseline_of(ruling.entries)) for entry in ruling.writes]
    written = {entry.name: entry for entry, _ in writes}
    return Plan(
        entries=[written.get(entry.name, entry) for entry in ruling.entries],
        writes=writes,
        results=[*refused, *results_of(ruling, store, contents)],
        done=[loaded[candidate] for candidate in ruling.done],
        held=[(loaded[each], Candidate(contents.golden(each.md5), each.provenance)) for each in ruling.held],
    )


def _narrow_choices(ruling: Ruling, only: Choice | None) -> None:
    """One command takes all candidates of a case, so none is offered a choice that another rules out."""
    for at, outcome in enumerate(ruling.outcomes):
        if isinstance(outcome, Held) and outcome.needs and outcome.open_choice is None:
            ruling.outcomes[at] = replace(outcome, open_choice=only)
