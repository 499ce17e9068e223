"""Commands about earlier versions of goldens."""

from __future__ import annotations

from typing import Annotated

import typer

from gm.cli.changes import Markdown, emit_changes, require_one_format
from gm.cli.shared import Case, Cases, Json, emit, is_interactive, open_store, quiet_stdout


def log(case: Case, as_json: Json = False) -> None:
    """Show the commits that changed a case's goldens, with their reasons."""
    from gm.report.history import log_lines
    from gm.workflows.history.log import log

    found = log(open_store(), case)
    emit(found, as_json, lambda: log_lines(found))


def diff(
    revisions: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[REV [REV]]", help="As in git, also A..B and A...B. Default: HEAD against the working tree."
        ),
    ] = None,
    cases: Annotated[
        list[str] | None, typer.Option("--case", metavar="CASE", help="A name or a glob; repeat for several.")
    ] = None,
    keys: Annotated[
        list[str] | None,
        typer.Option(
            "--key",
            metavar="KEY",
            help="Compare two goldens of one case: give it twice, or once for one against the baseline. "
            "It takes a golden's name or parts of its key, such as sm_90,fp16.",
        ),
    ] = None,
    markdown: Markdown = False,
    as_json: Json = False,
) -> None:
    """Show in numbers how goldens differ between commits, or between two keys."""
    from gm.workflows.history.diff import diff_keys, diff_revisions

    require_one_format(as_json, markdown)
    store, revisions, cases = open_store(), revisions or [], cases or []
    found = diff_keys(store, revisions, cases, keys) if keys else diff_revisions(store, revisions, cases)
    emit_changes(found, as_json, markdown, heading="Goldens", nothing="No golden differs.")


def restore(
    case: Case,
    revision: Annotated[str, typer.Option("--rev", metavar="REV", help="A git revision, such as HEAD~1.")],
    as_json: Json = False,
) -> None:
    """Bring back every golden of a case as a commit had them."""
    from gm.workflows.history.restore import restore

    done = restore(open_store(), case, revision)
    lines = [*(f"restored  {name}" for name in done.restored), *(f"removed   {name}" for name in done.removed)]
    last = "Check them with `gm verify`, then commit." if lines else f"The goldens are as at {revision} already."
    emit(done, as_json, lambda: [*lines, *map(_kept, done.kept_aside), last])


def mv(
    old: Annotated[
        str, typer.Argument(metavar="OLD", help="A case, a test, a test class, a test file or a folder of tests.")
    ],
    new: Annotated[str, typer.Argument(metavar="NEW", help="Its new name. End both with * to change how names start.")],
    as_json: Json = False,
) -> None:
    """Give the goldens of a renamed case or test its new name, with every key and their history."""
    from gm.report.history import move_lines
    from gm.workflows.history.move import move

    moved = move(open_store(), old, new)
    emit(moved, as_json, lambda: move_lines(moved))


def prune(
    cases: Cases = None,
    redundant: Annotated[
        bool,
        typer.Option("--redundant", help="Also those that another golden could stand in for. `--exact` needs them."),
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove what is listed, without asking.")] = False,
    as_json: Json = False,
) -> None:
    """List the goldens that are stale or that nothing checks, and remove them if you agree."""
    from gm.report.changes import one_line
    from gm.report.terminal import say

    store = open_store()
    with quiet_stdout(as_json):
        from gm.workflows.project.prune import list_prunable, prune

        listing = list_prunable(store, cases or (), redundant=redundant)
    listed, narrowed = [item for _, item in listing.goldens], [item for _, item in listing.narrowed]
    count = len(listed) + len(narrowed)
    lines = [
        *(f"{item.kind:<10}{item.golden}: {item.why}" for item in listed),
        *(f"narrowed  {item.case}: its checks for {', '.join(item.dropped)}. The baseline stays" for item in narrowed),
        *(f"note: {note}" for note in listing.notes),
    ]
    if any(item.kind == "stale" for item in listed):
        lines.append("A stale golden is older than its case's baseline, so no check uses it.")
    if any(item.kind == "orphaned" for item in listed):
        lines.append("If a case or a test was renamed, keep its goldens with `gm mv OLD NEW`.")
    for line in () if as_json else lines:
        say(one_line(line))
    removes = bool(count) and (yes or (is_interactive(as_json) and typer.confirm(f"Remove these {count}?")))
    aside = prune(store, listing) if removes else []
    if removes:
        last = f"{count} removed. `gm restore CASE --rev HEAD` brings a case's goldens back."
    else:
        last = f"{count} can go. To remove them, add --yes." if count else "Nothing to prune."
    found = {"goldens": listed, "narrowed": narrowed, "removed": removes, "notes": listing.notes, "kept_aside": aside}
    emit(found, as_json, lambda: [*map(_kept, aside), last])


def _kept(copy: str) -> str:
    return f"A pointer that was never committed is kept as {copy}."


COMMANDS = (log, diff, restore, mv, prune)
