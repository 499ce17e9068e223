"""Commands that set up a project and move its data."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gm.cli.shared import Cases, Json, emit, open_store

if TYPE_CHECKING:
    from gm.workflows.project.transfer import Transfer


def init(
    remote: Annotated[
        str | None,
        typer.Option(metavar="URL", help="A DVC remote, such as s3://bucket/goldens. Default: .dvc/store, in git."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Set up this folder: DVC, ignore rules and an example case."""
    from gm.workflows.project.init import init

    done = init(Path.cwd(), remote)
    first = (
        f"Next: run `gm regenerate` to record {done.example}, then commit."
        if done.example
        else "Next: `gm regenerate`."
    )
    moved = (
        ["Run `gm push` to copy the goldens that you already have, with their history, then commit."]
        if remote and not done.example
        else []
    )
    emit(done, as_json, lambda: [f"Goldens live in goldens/, and their data in {done.remote}.", *(moved or [first])])


def push(cases: Cases = None, as_json: Json = False) -> None:
    """Send goldens' data to the DVC remote, with the versions that earlier commits point to."""
    from gm.workflows.project.transfer import push

    _report(push(open_store(), cases or ()), "pushed", as_json)


def pull(cases: Cases = None, as_json: Json = False) -> None:
    """Fetch goldens' data from the DVC remote. Checks fetch what they need by themselves."""
    from gm.workflows.project.transfer import pull

    _report(pull(open_store(), cases or ()), "pulled", as_json)


def _report(transfer: Transfer, verb: str, as_json: bool) -> None:
    problems = [f"{problem.golden}: {problem.message}" for problem in transfer.problems]
    lost = [f"warning: {problem.golden}: {problem.message}" for problem in transfer.lost]
    earlier = f", and {len(transfer.earlier)} earlier versions" if transfer.earlier else ""
    summary = f"{len(transfer.moved)} {verb}, of {transfer.total} goldens{earlier}"
    emit(transfer, as_json, lambda: [*lost, *problems, summary], int(bool(problems)))


COMMANDS = (init, push, pull)
