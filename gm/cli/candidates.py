"""Commands that decide about candidates."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gm.cli.asking import ask_about_origin, ask_about_pending
from gm.cli.changes import Markdown, emit_changes, require_one_format
from gm.cli.shared import (
    Cases,
    Diverge,
    Json,
    Reason,
    Supersede,
    decision_of,
    emit,
    emit_results,
    is_interactive,
    open_store,
)
from gm.errors import UsageError

if TYPE_CHECKING:
    from gm.store.store import Store

Sources = Annotated[
    list[Path] | None,
    typer.Option(
        "--from",
        metavar="PATH",
        help="A folder, a zip file or a tar file of candidates; repeat for several. Default: goldens/.pending.",
    ),
]


def review(cases: Cases = None, sources: Sources = None, markdown: Markdown = False, as_json: Json = False) -> None:
    """Show what candidates would change, and at a terminal accept or reject them. It needs no GPU."""
    from gm.report.advice import after_review
    from gm.workflows.accept.branch import from_other_branches
    from gm.workflows.accept.pending import open_candidates
    from gm.workflows.history.changes import Changes

    require_one_format(as_json, markdown)
    store, found = open_store(), Changes((), ())
    cases, sources = _sorted_out(cases, sources)
    with _candidates(store, sources) as files:
        by_case, refused = open_candidates(store, files, cases)
        if by_case or refused:
            from gm.workflows.accept.review import review

            found = review(store, by_case, refused)
        if found.cases and is_interactive(as_json) and not markdown:
            from gm.cli.reviewing import decide

            raise typer.Exit(decide(store, found, by_case, files))
        strangers = from_other_branches(store, by_case.values()).values()
    foreign = {candidate.provenance.case for own in strangers for candidate in own}
    then = "\n".join(f"next: {step}" for step in after_review(found, cases, list(map(str, sources)), foreign))
    emit_changes(found, as_json, markdown, heading="Candidates", nothing=_nothing(store, cases, sources), then=then)


def accept(
    cases: Cases = None,
    sources: Sources = None,
    reason: Reason = None,
    supersede: Supersede = False,
    diverge: Diverge = False,
    any_commit: Annotated[
        bool, typer.Option("--any-commit", help="Also take candidates from a commit that is not on this branch.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Make candidates goldens. It needs no GPU."""
    from gm.report import commands
    from gm.workflows.accept.apply import accept
    from gm.workflows.accept.branch import from_other_branches, not_taken
    from gm.workflows.accept.pending import open_candidates

    store, decision = open_store(), decision_of(reason, supersede, diverge)
    cases, sources = _sorted_out(cases, sources)
    with _candidates(store, sources) as files:
        strangers = {} if any_commit else from_other_branches(store, open_candidates(store, files, cases)[0].values())
        kept_back = {
            origin: own
            for origin, own in strangers.items()
            if not (is_interactive(as_json) and ask_about_origin(origin, own))
        }
        paths = files.keys() - {candidate.path for own in kept_back.values() for candidate in own}
        results = accept(store, [path for path in files if path in paths], decision, cases, files)
        again = commands.accept(cases, list(map(str, sources)), reason=bool(decision.reason), choice=decision.choice)
        results += not_taken(kept_back, f"{again} --any-commit")
        if not results:
            raise UsageError(_nothing(store, cases, sources))
        results = ask_about_pending(store, results, decision, files) if is_interactive(as_json) else results
    emit_results(results, as_json, sources=list(map(str, sources)))


def reject(cases: Cases = None, as_json: Json = False) -> None:
    """Delete pending candidates: those of some cases, or single ones by their file's name."""
    from gm.workflows.accept.pending import reject

    store = open_store()
    rejected = reject(store, cases or ())
    if cases and not rejected:
        raise UsageError(_nothing(store, cases, None))
    emit({"rejected": rejected}, as_json, lambda: [*rejected, f"{len(rejected)} rejected"])


def _sorted_out(cases: list[str] | None, sources: list[Path] | None) -> tuple[list[str], list[Path]]:
    """The shell expands `--from *.zip` to one option and several arguments."""
    from gm.store.artifacts import is_artifact

    words = cases or []
    more = [word for word in words if (is_artifact(word) or "/" in word) and _is_source(word)]
    return [word for word in words if word not in more], [*(sources or ()), *map(Path, more)]


def _is_source(word: str) -> bool:
    """A test's file names its cases."""
    return not word.endswith(".py") and os.path.exists(word)  # noqa: PTH110 (a test's id can be too long for a path)


@contextlib.contextmanager
def _candidates(store: Store, sources: list[Path]) -> Iterator[dict[Path, str]]:
    from gm.store.artifacts import gathered
    from gm.store.pending import Pending

    if not sources:
        yield {path: str(path) for path in Pending(store.project.pending).files()}
        return
    with gathered(sources) as files:
        yield files


def _nothing(store: Store, cases: list[str] | None, sources: list[Path] | None) -> str:
    places = ", ".join(map(str, sources or ())) or store.project.show(store.project.pending)
    hint = "`gm review` with no case shows all." if cases else "A failing `gm verify` leaves some."
    return f"There are no {'such ' * bool(cases)}candidates in {places}. {hint}"


COMMANDS = (review, accept, reject)
