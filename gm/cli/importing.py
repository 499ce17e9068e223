"""The command that brings in expected outputs from other tools."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gm.cli.shared import Json, Reason, decision_of, emit_results, open_store, quiet_stdout
from gm.key import parse_precision


def import_(
    case: Annotated[
        str,
        typer.Argument(
            metavar="CASE", help="A case's name or a test's id. For a folder: a glob, or a name with {case} in it."
        ),
    ],
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A torch.save, .npy, .npz or safetensors file, or a folder of them.")
    ],
    pattern: Annotated[
        str | None, typer.Option(help="How the files of a folder are named, such as 'test_{case}_expect.pkl'.")
    ] = None,
    select: Annotated[
        str | None, typer.Option(metavar="PATH", help="Take only this part of each file, such as logits or 0.boxes.")
    ] = None,
    precision: Annotated[
        str | None, typer.Option(help="tf32, fp16 or bf16, if the values were computed under it and not at fp32.")
    ] = None,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="WORD", help="Waive a refusal: nonfinite or vacuous.")
    ] = None,
    reason: Reason = None,
    supersede: Annotated[bool, typer.Option("--supersede", help="Replace the case's baseline. Needs -m.")] = False,
    as_json: Json = False,
) -> None:
    """Make an existing file of expected outputs a case's baseline, marked as of unknown origin."""
    from gm.workflows.importing.files import sources

    store, files = open_store(), sources(case, file, pattern)
    recorded_at = parse_precision(precision) if precision else None

    from gm.workflows.importing.baselines import Importing, import_files

    asked = Importing(decision_of(reason, supersede, False), recorded_at, select, tuple(allow or ()))
    with quiet_stdout(as_json):
        results = import_files(store, files, asked)
    emit_results(results, as_json)


COMMANDS = (import_,)
