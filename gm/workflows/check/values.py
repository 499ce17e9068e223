"""Checking values that gm did not compute and cannot compute again."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from gm.compare.expectation import Expectation
from gm.compare.outputs import Outputs
from gm.environment.detect import CPU, detect_context, resolve_device
from gm.environment.flags import AUTOCAST_DTYPES, Flags
from gm.errors import Refusal
from gm.fallback import select
from gm.key import Key, Precision, parse_precision
from gm.store.pending import Candidate
from gm.tensors.tree import Tree
from gm.workflows.check.candidate import Checked, disagreement_with, provenance_of, wants_candidate
from gm.workflows.check.verdict import Subject, compare
from gm.workflows.check.worth import with_worth
from gm.workflows.request import Policy


def infer_device(tree: Tree, declared: str | torch.device | None) -> torch.device:
    if declared is not None:
        return resolve_device(declared)
    return next((t.device for t in tree.leaves.values() if isinstance(t, Tensor) and t.device.type != "cpu"), CPU)


def infer_precision(tree: Tree | None, device: torch.device, declared: str | None) -> Precision:
    if declared is not None:
        return parse_precision(declared)
    dtypes = {leaf.dtype for leaf in tree.leaves.values() if isinstance(leaf, Tensor)} if tree else set()
    autocast = [precision for precision, dtype in AUTOCAST_DTYPES.items() if dtype in dtypes]
    return autocast[-1] if autocast else Flags.current(device).precision


def check_values(
    subject: Subject,
    key: Key,
    device: torch.device,
    outputs: Outputs,
    policy: Policy,
    allow: Collection[str],
    declared: bool,
) -> Checked:
    verdict = compare(subject, key, select(subject.entries, key), outputs)
    verdict.origin = "values"
    if not wants_candidate(verdict, policy):
        assert verdict.expectation is not None
        result = verdict.result(exact=policy.exact, context={})
        return Checked(with_worth(result, outputs, verdict.expectation, None, "values"))

    from gm.diagnosis.causes import diagnose_values  # a passing run saves 30 imports
    from gm.measure.assemble import values_golden

    if verdict.differences:
        verdict.diagnosis = diagnose_values(
            verdict.differences, "Give it the model with `golden.run`, and it can name the cause."
        )
    context = detect_context(device)
    result = verdict.result(exact=policy.exact, context=context)
    if not policy.leaves_candidates:
        return Checked(result)
    try:
        golden, warnings = values_golden(key, outputs, allow)
    except Refusal as refusal:
        return Checked.refused(result, refusal, policy)
    provenance = provenance_of(
        subject,
        key,
        verdict,
        disagreement_with(verdict),
        context,
        can_be_baseline=True,
        diagnosis=verdict.diagnosis,
        declared=declared,
    )
    if policy.records:
        result = with_worth(result, outputs, Expectation(golden, key.precision), None, "values")
    return Checked(result.warned(*warnings), [Candidate(golden, provenance)])
