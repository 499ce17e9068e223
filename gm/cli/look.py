"""Commands that look and change nothing."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gm.cli.shared import (
    Case,
    Cases,
    Cuda,
    Device,
    Forms,
    Json,
    Precisions,
    Sm,
    SomeCases,
    Torch,
    emit,
    emit_results,
    forms_of,
    open_store,
    precisions_of,
    quiet_stdout,
    selector_of,
)
from gm.cli.stopping import stoppable
from gm.key import PRECISIONS, Key, Precision, parse_precision

if TYPE_CHECKING:
    from gm.schema import Entry


def status(
    cases: Cases = None,
    check: Annotated[bool, typer.Option("--check", help="Fail if a fresh clone could not read some golden.")] = False,
    as_json: Json = False,
) -> None:
    """Show which goldens exist, by case and environment."""
    from gm.report.matrix import overview_lines
    from gm.workflows.project.status import overview

    found = overview(open_store(), cases or (), check=check)
    emit(found, as_json, lambda: overview_lines(found), int(bool(found.problems)))


def show(
    case: Case,
    device: Device = None,
    precision: Annotated[str, typer.Option(help="fp32, tf32, fp16 or bf16.")] = "fp32",
    cuda: Cuda = None,
    sm: Sm = None,
    torch: Torch = None,
    as_json: Json = False,
) -> None:
    """Show which golden a case is checked against, and why: here, or where --cuda, --sm and --torch say."""
    from gm.report.matrix import shown_lines
    from gm.workflows.project.status import recorded_cases, show, stated_key

    store, selector, at = open_store(), selector_of(cuda, sm, torch), parse_precision(precision)
    backend = device and device.partition(":")[0]
    shown = [
        show(
            store, entries, stated_key(entries, selector, at, backend) if selector else _probed_key(entries, device, at)
        )
        for entries in recorded_cases(store, case).values()
    ]
    emit({"cases": shown}, as_json, lambda: [line for one in shown for line in shown_lines(one)])


def env(device: Device = None, as_json: Json = False) -> None:
    """Show this environment's key, and the context that is recorded beside it."""
    from gm.environment.detect import detect_context, detect_key, resolve_device, why_unsupported

    where = resolve_device(device)
    key, context = detect_key(where, "fp32"), detect_context(where)
    precisions = [precision for precision in PRECISIONS if why_unsupported(where, precision) is None]
    rows = {"key": key.environment, "device": str(where), "precisions": ", ".join(precisions), **context}
    found = {"key": key, "device": str(where), "precisions": precisions, "context": context}
    emit(found, as_json, lambda: [f"{name:<12}{value}" for name, value in rows.items()])


def diagnose(
    cases: SomeCases,
    repro: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For the cause `backend`, write a script that shows it without gm."),
    ] = None,
    device: Device = None,
    precisions: Precisions = None,
    forms: Forms = None,
    lane: Annotated[str | None, typer.Option(metavar="NAME", help="In this lane of pyproject.toml.")] = None,
    as_json: Json = False,
) -> None:
    """Show the full evidence for a case, layer by layer."""
    from gm.report.terminal import progress, say
    from gm.workflows.request import Request

    store = open_store()
    if repro is not None and Path.cwd().resolve() != store.project.root:
        repro = repro.absolute()  # cases run in the root
    request = Request(
        cases=tuple(cases),
        device=device,
        precisions=precisions_of(precisions),
        forms=forms_of(forms),
        evidence=True,
        repro=None if repro is None else str(repro),
    )
    with stoppable(), quiet_stdout(as_json):
        if lane is None:
            from gm.workflows.check.diagnose import diagnose_cases

            results = diagnose_cases(store, request)
        else:
            from gm.lanes.diagnose import diagnose_in_lane

            with progress() as advance:
                results = diagnose_in_lane(store, request, lane, advance, lambda text: say(text, error=True))
    emit_results(results, as_json, full=True)


def _probed_key(entries: list[Entry], device: str | None, precision: Precision) -> Key:
    from gm.environment.detect import detect_key, resolve_device
    from gm.environment.libraries import installed_versions
    from gm.fallback import current

    libraries = installed_versions(name for entry in current(entries) for name in entry.key.libraries)
    return detect_key(resolve_device(device), precision, libraries)


COMMANDS = (diagnose, status, show, env)
