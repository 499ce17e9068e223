"""Asking at a terminal for the reason and the choice that pending candidates need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from gm.choice import Choice
    from gm.result import Result
    from gm.store.pending import CandidateFile
    from gm.store.store import Store
    from gm.workflows.accept.apply import Names
    from gm.workflows.request import Decision

_MEANINGS: dict[Choice, str] = {
    "supersede": "[s]upersede: the case changed",
    "diverge": "[d]iverge: only this environment differs",
}


def ask_about_pending(
    store: Store, results: Sequence[Result], given: Decision, names: Names | None = None
) -> list[Result]:
    """Ask once for each case that waits. An empty answer leaves it pending."""
    from gm.report.terminal import print_result

    answered, asker = list(results), Asker(store, given, names)
    for case in dict.fromkeys(result.case for result in results if result.needs):
        own = [result for result in answered if result.case == case and result.status == "pending"]
        for result in (result for result in own if result.needs):
            print_result(result, advice=False)
        answered = [result for result in answered if result not in own] + asker.settle(own)
    return answered


class Asker:
    def __init__(self, store: Store, given: Decision, names: Names | None) -> None:
        self._store, self._given, self._names = store, given, names
        self._reason: str | None = None

    def settle(self, results: list[Result]) -> list[Result]:
        """Ask about one case. A new baseline can leave another candidate in need of a choice of its own."""
        from gm.report.terminal import print_result
        from gm.workflows.accept.apply import settle

        finished: list[Result] = []
        while any(result.needs for result in results) and (decision := self._ask(results)):
            settled = settle(self._store, results, decision, self._names)
            finished += [result for result in settled if result.status != "pending"]
            results = [result for result in settled if result.status == "pending"]
            if len(results) == len(settled):
                break
            for result in results:
                print_result(result, advice=False)
        return finished + results

    def _ask(self, results: list[Result]) -> Decision | None:
        from gm.workflows.accept.results import only_choice
        from gm.workflows.request import Decision

        needs_choice = any(result.needs == "choice" for result in results)
        choice = ask_choice(only_choice(results)) if needs_choice else self._given.choice
        if needs_choice and choice is None:
            return None
        reason = self._given.reason or ask_reason(self._reason)
        self._reason = reason or self._reason
        return Decision(reason, choice) if reason else None


def ask_letter(question: str, letters: str, default: str) -> str:
    while (answer := typer.prompt(question, default=default).strip().lower()[:1]) not in set(letters):
        pass
    return answer


def ask_choice(only: Choice | None) -> Choice | None:
    offered = {choice[0]: choice for choice in _MEANINGS if only in (None, choice)}
    question = "; ".join([*(_MEANINGS[choice] for choice in offered.values()), "[l]eave pending"])
    return offered.get(ask_letter(question, "".join(offered) + "l", "l"))


def ask_about_origin(origin: str, candidates: Sequence[CandidateFile]) -> bool:
    from gm.report.changes import one_line

    cases = ", ".join(dict.fromkeys(candidate.provenance.case for candidate in candidates))
    fact = f"Candidates of {cases} were made {origin}."
    return typer.confirm(f"{one_line(fact)} Accept them?")


def ask_reason(previous: str | None) -> str | None:
    """One change often touches many cases, so the last answer is offered again."""
    question = "Reason ('-' leaves it pending)" if previous else "Reason (empty leaves it pending)"
    answer = typer.prompt(question, default=previous or "", show_default=bool(previous)).strip()
    return None if answer in ("", "-") else answer
