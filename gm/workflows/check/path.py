"""The one path of a model's check: run, select, compare, deep checks, diagnose, candidate."""

from __future__ import annotations

from collections.abc import Sequence

from gm.fallback import select
from gm.run.runner import RealPass
from gm.variant import Variant
from gm.workflows.check.candidate import Checked
from gm.workflows.check.draws import run_to_check
from gm.workflows.check.model import ModelCheck
from gm.workflows.check.record import with_candidates
from gm.workflows.check.verdict import compare


def check_model(check: ModelCheck, variants: Sequence[Variant]) -> list[Checked]:
    """Check each variant of a model. One that passes a sharp output check costs a single forward pass.

    Candidates come last, because a failure of one variant decides whether the others are recorded too.
    """
    subject, errors = check.subject, []
    for variant in variants:
        try:
            run = check.run(variant)
            with check.undisturbed():
                key = check.key(variant.precision)
                selection = select(subject.entries, key)
                verdict = compare(subject, key, selection, run.outputs)
                drawn = run_to_check(check, run, verdict)
                if isinstance(drawn, RealPass) and drawn is not run:
                    run = check.runs[variant] = drawn
                    verdict = compare(subject, key, selection, run.outputs)
                stopped = None if isinstance(drawn, RealPass) else drawn
                verdict.deep = stopped or check.deeply(run, verdict.expectation, verdict.differences)
                verdict.diagnosis = check.diagnose(run, verdict)
            check.verdicts[variant] = verdict
        except Exception as error:
            if check.is_borrowed:
                raise
            errors.append(Checked.raised(subject.case, variant, error))
    return [*with_candidates(check), *errors]
