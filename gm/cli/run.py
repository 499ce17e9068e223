"""The commands that run cases."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Annotated

import typer

from gm.cli.asking import ask_about_pending
from gm.cli.reports import Html, Junit, write_reports
from gm.cli.shared import (
    Cases,
    Cuda,
    Device,
    Diverge,
    Forms,
    Json,
    Precisions,
    Reason,
    Sm,
    Supersede,
    Torch,
    decision_of,
    emit_results,
    forms_of,
    is_interactive,
    open_store,
    precisions_of,
    selector_of,
)
from gm.errors import GmError, UsageError
from gm.names import suggestion
from gm.requirement import Selector
from gm.variant import EAGER

if TYPE_CHECKING:
    from gm.result import Result
    from gm.workflows.request import Placement, Policy, Request


def _complete_lane(incomplete: str) -> list[str]:
    try:
        return [name for name in open_store().project.config.lanes if name.startswith(incomplete)]
    except GmError:
        return []


NoDiagnose = Annotated[bool, typer.Option("--no-diagnose", help="Do not run a failing model again to find the cause.")]
Deep = Annotated[
    bool | None,
    typer.Option(
        "--deep/--no-deep",
        help="Always, or never, check in float64 and operator by operator. By default: where the output is not enough.",
        show_default=False,
    ),
]
Lanes = Annotated[
    list[str] | None,
    typer.Option("--lane", metavar="NAME", help="In this lane; repeat for several.", autocompletion=_complete_lane),
]
AllLanes = Annotated[bool, typer.Option("--all-lanes", help="In every lane of pyproject.toml.")]
Share = Annotated[str | None, typer.Option(metavar="I/N", help="Only this share of the cases, from 1/N to N/N.")]
Jobs = Annotated[
    int | None,
    typer.Option(
        "--jobs", "-j", metavar="N", help="In N worker processes or Slurm tasks. A crash then costs one case."
    ),
]
Timeout = Annotated[float | None, typer.Option(metavar="MINUTES", help="Stop a case that takes longer, and go on.")]


def regenerate(
    cases: Cases = None,
    failing: Annotated[
        bool, typer.Option("--failing", help="Record only where the check fails or has no golden.")
    ] = False,
    reason: Reason = None,
    supersede: Supersede = False,
    diverge: Diverge = False,
    no_accept: Annotated[
        bool, typer.Option("--no-accept", help="Leave the candidates pending, for `gm accept`.")
    ] = False,
    device: Device = None,
    precisions: Precisions = None,
    cuda: Cuda = None,
    sm: Sm = None,
    torch: Torch = None,
    lanes: Lanes = None,
    all_lanes: AllLanes = False,
    shard: Share = None,
    jobs: Jobs = None,
    timeout: Timeout = None,
    no_diagnose: NoDiagnose = False,
    deep: Deep = None,
    as_json: Json = False,
) -> None:
    """Record goldens for this environment. A result that contradicts a golden needs a reason."""
    from gm.cli.following import LiveReport
    from gm.report.terminal import say
    from gm.workflows.project.size import size_hint
    from gm.workflows.request import Policy

    store, decision = open_store(), decision_of(reason, supersede, diverge)
    placement = _placement(selector_of(cuda, sm, torch), lanes, all_lanes, jobs, timeout)
    obstacle = "--no-accept was given" if no_accept else store.why_read_only()
    if obstacle is None:
        store.require_dvc()
    policy = Policy(
        "regenerate failing" if failing else "regenerate", diagnose=not no_diagnose, choice=decision.choice, deep=deep
    )
    results = LiveReport(as_json=as_json).run(store, _request(policy, cases, device, precisions, shard), placement)

    from gm.workflows.accept.apply import left_pending, settle

    if obstacle is None:
        results = settle(store, results, decision)
        results = ask_about_pending(store, results, decision) if is_interactive(as_json) else results
        if hint := size_hint(store, results):
            say(hint, style="yellow", error=True)
    else:
        results = left_pending(results)
        if any(result.candidates for result in results):
            folder = store.project.show(store.project.pending)
            say(
                f"As {obstacle}, the candidates stay in {folder}. `gm accept --from` takes them on any machine.",
                error=True,
            )
    emit_results(results, as_json)


def verify(
    cases: Cases = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Fail where this environment has no golden of its own.")
    ] = False,
    strict: Annotated[
        bool | None,
        typer.Option(
            "--strict/--no-strict",
            help="Fail if a golden that could be checked here was not. By default: unless a CASE is named.",
            show_default=False,
        ),
    ] = None,
    device: Device = None,
    precisions: Precisions = None,
    forms: Forms = None,
    cuda: Cuda = None,
    sm: Sm = None,
    torch: Torch = None,
    lanes: Lanes = None,
    all_lanes: AllLanes = False,
    shard: Share = None,
    jobs: Jobs = None,
    timeout: Timeout = None,
    no_diagnose: NoDiagnose = False,
    no_candidates: Annotated[
        bool, typer.Option("--no-candidates", help="Leave no new candidates, which saves most of a failure's time.")
    ] = False,
    deep: Deep = None,
    html: Html = None,
    junit: Junit = None,
    as_json: Json = False,
) -> None:
    """Check cases against their goldens, name the cause of each failure, and leave candidates."""
    from gm.cli.following import LiveReport
    from gm.report.terminal import Ticker, say
    from gm.workflows.project.form_status import remember_forms
    from gm.workflows.project.size import untracked_warning
    from gm.workflows.request import Policy

    store, placement = open_store(), _placement(selector_of(cuda, sm, torch), lanes, all_lanes, jobs, timeout)
    policy = Policy(exact=exact, diagnose=not no_diagnose, deep=deep, leaves_candidates=not no_candidates)
    request = _request(policy, cases, device, precisions, shard, forms)
    strict = not cases if strict is None else strict
    ticker = None if as_json else Ticker()
    on_stop = functools.partial(write_reports, None, html=html, junit=junit)
    results = LiveReport(as_json=as_json, strict=strict, ticker=ticker, on_stop=on_stop).run(store, request, placement)
    remember_forms(store.project, results, is_whole=not request.forms)
    if ticker:
        ticker.sum_up(results)
    write_reports(store, results, html, junit)
    if warning := untracked_warning(store, results):
        say(warning, style="yellow", error=True)
    _require_forms_ran(request, results)
    emit_results(results, as_json, are_shown=True)


def _require_forms_ran(request: Request, results: list[Result]) -> None:
    """A test's forms are known only once it has run, so a misspelt one shows no sooner."""
    ran = {EAGER, *(result.form for result in results if result.form)}
    for name in request.forms if request.shard is None and not any(result.failed for result in results) else ():
        if name not in ran:
            raise UsageError(f"No check that ran has the form {name!r}.{suggestion(name, ran)}")


def _request(
    policy: Policy,
    cases: list[str] | None,
    device: str | None,
    precisions: list[str] | None,
    shard: str | None,
    forms: list[str] | None = None,
) -> Request:
    from gm.workflows.request import Request, Shard

    share = None if shard is None else Shard.parse(shard)
    return Request(policy, tuple(cases or ()), device, precisions_of(precisions), share, forms_of(forms))


def _placement(
    selector: Selector, lanes: list[str] | None, all_lanes: bool, jobs: int | None, timeout: float | None
) -> Placement:
    from gm.workflows.request import Placement

    if lanes and all_lanes:
        raise UsageError("Give --lane or --all-lanes, not both.")
    if (jobs is not None and jobs < 1) or (timeout is not None and not timeout > 0):
        raise UsageError("--jobs and --timeout take a number above 0.")
    names = tuple(name.strip() for text in lanes or () for name in text.split(","))
    return Placement(selector, names, all_lanes, jobs, timeout)


COMMANDS = (regenerate, verify)
