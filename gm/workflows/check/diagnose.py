"""`gm diagnose`: the full evidence for one case, whether it passes or not. It leaves no candidate."""

from __future__ import annotations

from pathlib import Path

import msgspec

from gm.activity import running
from gm.cases.build import built
from gm.cases.declare import Case
from gm.cases.discover import user_traceback
from gm.compare.differences import distances
from gm.diagnosis.causes import diagnosis_of
from gm.diagnosis.investigation import experiment_of
from gm.diagnosis.localise import locate_at_fp32
from gm.diagnosis.repro import CaseAddress, write_repro
from gm.diagnosis.standalone import diagnose_kernels
from gm.environment.detect import resolve_device
from gm.errors import UsageError
from gm.result import Result
from gm.store.store import Store
from gm.variant import Variant
from gm.workflows.check.case import why_not_here
from gm.workflows.check.model import ModelCheck
from gm.workflows.check.path import check_model
from gm.workflows.check.suite import Work, find_work
from gm.workflows.check.verdict import Subject
from gm.workflows.pytest_child.run import check_owned
from gm.workflows.request import Policy, Request


def diagnose_cases(store: Store, request: Request) -> list[Result]:
    work = find_work(store, request.cases).having(request.forms)
    require_fit_for_repro(work, request)
    return diagnose_work(store, work, request, None if request.repro is None else Path(request.repro))


def require_fit_for_repro(work: Work, request: Request) -> None:
    if request.repro is not None and (work.owners or len(work.cases) != 1):
        raise UsageError(
            "--repro takes one case from a case file. For a test's model, call gm.diagnose(..., repro=DIR)."
        )


def diagnose_work(store: Store, work: Work, request: Request, repro: Path | None) -> list[Result]:
    results = [*work.errors, *(result for case in work.cases for result in _diagnose_case(store, case, request, repro))]
    return results + (check_owned(store.project, request, work.owners) if work.owners else [])


def _diagnose_case(store: Store, case: Case, request: Request, repro: Path | None) -> list[Result]:
    device, results = resolve_device(request.device), list[Result]()
    if not request.wants_eager and case.forms.keys().isdisjoint(request.forms):
        return []
    for precision in (p for p in case.precisions if p in (request.precisions or case.precisions)):
        if reason := why_not_here(case, device, precision):
            results.append(Result(case=case.name, precision=precision, status="unsupported", message=reason))
            continue
        try:
            with running(case.name), built(case, device) as runner:
                subject, has_cpu = Subject.of(store, case.name), case.runs_on("cpu")
                check = ModelCheck(
                    subject, runner, Policy(deep=True, leaves_candidates=False), case.precisions, has_cpu
                )
                is_first = not any(result.cause == "backend" for result in results)
                results.append(_evidence(check, Variant(precision), repro if is_first else None))
                if forms := request.form_variants(case.forms, [precision]):
                    from gm.workflows.check.forms import check_case_forms

                    results += [item.result for item in check_case_forms(check, case, forms, None, in_full=True)]
        except (Exception, SystemExit) as error:
            results.append(user_traceback(error).result(case.name, precision))
    return [result for result in results if request.lists(result)]


def _evidence(check: ModelCheck, variant: Variant, repro: Path | None) -> Result:
    (checked,) = check_model(check, [variant])
    if variant not in check.verdicts:
        return checked.result
    run, verdict = check.runs[variant], check.verdicts[variant]
    if verdict.expectation and not (verdict.diagnosis and verdict.diagnosis.layers):
        investigation = check.investigation(run, verdict, verdict.expectation)
        locate_at_fp32(investigation, check.runner.device, investigation.strict)
        if verdict.diagnosis is None:
            investigation.note(experiment_of("as run", distances(run.outputs, investigation.golden, variant.precision)))
        verdict.diagnosis = msgspec.structs.replace(
            verdict.diagnosis or diagnosis_of(investigation, None, 1), layers=tuple(investigation.layers)
        )
    if verdict.expectation is None:  # gm may have refused to record it
        verdict.diagnosis = diagnose_kernels(check.passes, run)
    result = check.result(verdict)
    result = msgspec.structs.replace(result, sees=checked.result.sees, warnings=checked.result.warnings)
    if repro is None:
        return result
    if result.cause != "backend" or result.diagnosis is None:
        return result.warned("No script was written: --repro is for a failure whose cause is `backend`.")
    try:
        source = CaseAddress(check.subject.store.project.root, check.subject.case)
        recorded = verdict.expectation.kernels_on(check.runner.device.type) if verdict.expectation else {}
        script = write_repro(repro, check.runner, run.flags, verdict.key, result.diagnosis, source, recorded)
    except UsageError as error:
        return result.warned(str(error))
    return msgspec.structs.replace(result, message=f"{script} shows the difference.")
