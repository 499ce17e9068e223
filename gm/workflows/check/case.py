"""Checking one case from a case file, at each of its precisions and in each of its forms."""

from __future__ import annotations

import dataclasses
import functools
import time

import msgspec
import torch

from gm.activity import notify
from gm.cases.build import built
from gm.cases.declare import Case
from gm.cases.sketching import with_sketching
from gm.environment.detect import detect_key, why_switched_off, why_unsupported
from gm.fallback import current
from gm.key import PRECISIONS, Precision
from gm.result import Result
from gm.store.pending import Candidate
from gm.store.store import Store
from gm.variant import Variant
from gm.workflows.check.candidate import Checked
from gm.workflows.check.model import ModelCheck
from gm.workflows.check.path import check_model
from gm.workflows.check.verdict import Subject
from gm.workflows.orphans.narrowed import dropped_checks
from gm.workflows.request import Request


def check_case(store: Store, case: Case, device: torch.device, request: Request) -> list[Checked]:
    """Whatever the case raises becomes a result, so that the other cases still run."""
    if not request.wants_eager and case.forms.keys().isdisjoint(request.forms):
        return []
    asked = [precision for precision in case.precisions if precision in (request.precisions or case.precisions)]
    reasons = {precision: why_not_here(case, device, precision) for precision in asked}
    runnable = [precision for precision in asked if reasons[precision] is None]
    if (
        request.policy.records
        and not runnable
        and not request.precisions
        and why_not_here(case, device, "fp32") is None
    ):
        runnable = ["fp32"]  # the baseline, which holds the limits of the precisions that cannot run here
    variants = [Variant(precision) for precision in runnable]
    try:
        subject = Subject.of(store, case.name)
        dropped = [] if request.policy.records else dropped_checks(subject, case, device, request.precisions)
        checked = _check(subject, case, device, request, variants) if variants else []
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        checked, dropped = [Checked.raised(case.name, (variants or [Variant(case.precisions[0])])[0], error)], []
    skipped = [Checked(result) for result in dropped]
    skipped += [
        _unsupported(case, device, precision, reason, checked)
        for precision, reason in reasons.items()
        if reason and all(result.precision != precision for result in dropped)
    ]
    skipped += [
        Checked(Result(case=case.name, precision=each.precision, form=each.form, status="unsupported", message=reason))
        for each in request.form_variants(case.forms, asked)
        if (reason := reasons[each.precision])
    ]
    order, forms = PRECISIONS, [None, *case.forms]
    shown = [item for item in (*checked, *skipped) if request.lists(item.result)]
    return sorted(shown, key=lambda item: (forms.index(item.result.form), order.index(item.result.precision or "fp32")))


def _check(
    subject: Subject, case: Case, device: torch.device, request: Request, variants: list[Variant]
) -> list[Checked]:
    store, deadline = subject.store, request.timeout and time.monotonic() + 60 * request.timeout
    if request.policy.choice == "supersede":
        case = dataclasses.replace(case, options=with_sketching(case.options, store.project, case.name, anew=True))
    if not request.policy.records and request.policy.leaves_candidates:
        _tell_of_missing(subject, variants)
    with built(case, device, deadline) as runner:
        check = ModelCheck(subject, runner, request.policy, case.precisions, case.runs_on("cpu"))
        checked = check_model(check, variants)
        if forms := request.form_variants(case.forms, [variant.precision for variant in variants]):
            from gm.workflows.check.forms import check_case_forms

            checked += check_case_forms(check, case, forms, deadline)
    return [Checked(item.result, [_with_scope(each, case) for each in item.candidates]) for item in checked]


def _with_scope(candidate: Candidate, case: Case) -> Candidate:
    return Candidate(candidate.golden, msgspec.structs.replace(candidate.provenance, scope=case.scope))


def _tell_of_missing(subject: Subject, variants: list[Variant]) -> None:
    """Measuring a candidate can take minutes, which nobody expects of a check."""
    recorded = {entry.key.precision for entry in current(subject.entries)}
    missing = [variant.precision for variant in variants if variant.precision not in recorded]
    if missing and subject.baseline_golden:
        missing = [precision for precision in missing if precision not in subject.baseline_golden.record.precisions]
    if missing:
        notify(
            f"{subject.case} has no golden for {', '.join(missing)}, so it fails. Measuring a candidate for "
            "`gm accept`, which takes as long as `gm regenerate`."
        )


def why_not_here(case: Case, device: torch.device, precision: Precision) -> str | None:
    if not case.runs_on(detect_key(device, precision).backend):
        return f"the case runs only on {', '.join(case.devices)}"
    return why_unsupported(device, precision)


def _unsupported(
    case: Case, device: torch.device, precision: Precision, reason: str, checked: list[Checked]
) -> Checked:
    """A precision that cannot run here can still be refused here, from its emulation."""
    result = functools.partial(Result, case=case.name, precision=precision)
    for item in checked:
        for candidate in item.candidates:
            if refused := candidate.golden.record.refused.get(precision):
                return Checked(
                    result(status="refused", cause=refused.word or None, where=refused.where, message=refused.message)
                )
    is_by_choice = case.runs_on(detect_key(device, precision).backend) and why_switched_off(device, precision)
    return Checked(result(status="unsupported", message=reason, unchecked="skipped" if is_by_choice else None))
